//! `dead-letters list` and `show`.

use super::args::DeadLetterArgs;
use super::letter::Integrity;
use crate::cli::background_stdout::Printer;
use crate::cli::format::counted;
use crate::cli::{CliError, CliResult, connect, output};
use crate::config::Purpose;

pub async fn print(mut args: DeadLetterArgs, with_body: bool) -> CliResult {
    let config = args.flags.load()?.broker()?;
    let mut count = 0;
    Printer::run(args.json, async |printer| {
        connect::with_session(&config, Purpose::OtherTool, async |session| {
            let mut reader = args.selection.open(session, &config.destinations).await?;
            while let Some(letter) = args.selection.next(&mut reader).await? {
                let text = match (args.json, with_body) {
                    (true, _) => letter.json(with_body),
                    (false, true) => letter.details(),
                    (false, false) => letter.line(),
                };
                printer.line(text).await?;
                count += 1;
            }
            Ok(())
        })
        .await
    })
    .await?;
    if count == 0 || !with_body {
        output::notice(counted(count, "dead letter"));
    }
    Ok(())
}

/// Prints the original bytes of one letter.
pub async fn print_raw(mut args: DeadLetterArgs) -> CliResult {
    let config = args.flags.load()?.broker()?;
    if args.selection.ids.len() > 1 {
        return Err(CliError::Usage("`--raw` takes one id".to_owned()));
    }
    let letter = connect::with_session(&config, Purpose::OtherTool, async |session| {
        let mut reader = args.selection.open(session, &config.destinations).await?;
        Ok(args.selection.next(&mut reader).await?)
    });
    let why = match letter.await? {
        Some(letter) if letter.integrity != Integrity::Incomplete => {
            return output::bytes(&letter.body);
        }
        Some(_) => "the letter is incomplete, so its original bytes are not known",
        None => "the letter does not match the filters",
    };
    Err(CliError::Running(why.to_owned()))
}
