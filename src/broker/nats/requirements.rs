//! What `check --requirements` prints for NATS.

use super::permissions::RequiredSubjects;
use super::stream_spec::{REPLICAS, StreamSpec};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;

/// A shell script that creates the streams, with the permissions in a comment.
pub fn requirements(config: &BrokerConfig, destinations: &[Destination]) -> String {
    let specs = StreamSpec::all(config, destinations);
    let mut lines = vec!["# Streams. On a single server, run this with REPLICAS=1.".to_owned()];
    lines.extend(specs.iter().map(create_command));

    let required = RequiredSubjects::new(&specs, config.create);
    lines.push("\n# The bridge's user, in the server's configuration:\n#   permissions {".into());
    for (action, subjects) in [("publish", required.publish), ("subscribe", required.subscribe)] {
        lines.push(format!("#     {action}: ["));
        lines.extend(subjects.iter().map(|subject| format!("#       {subject:?}")));
        lines.push("#     ]".into());
    }
    lines.push("#   }\n".into());
    lines.join("\n")
}

fn create_command(spec: &StreamSpec) -> String {
    let common = format!("--storage=file --replicas=\"${{REPLICAS:-{REPLICAS}}}\"");
    let StreamSpec { name, filter, .. } = spec;
    if spec.kind.is_none() {
        let bucket = spec.subject.trim_start_matches("$KV.");
        return format!("nats kv add {bucket} --history=1 {common}");
    }
    let retention = if spec.is_queue() { "work" } else { "limits" };
    let hours = spec.max_age().as_secs() / 3600;
    let window = match spec.duplicate_window().as_secs() / 60 {
        0 => String::new(),
        minutes => format!(" --dupe-window={minutes}m"),
    };
    let filter = filter.replace('\'', r"'\''");
    format!(
        "nats stream add {name} --subjects='{filter}' --retention={retention} \
         --max-age={hours}h{window} --discard=new {common} --defaults"
    )
}
