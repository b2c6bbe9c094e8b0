//! What `check` says about NATS: its version, each stream, and the user's permissions.

use super::client::NatsClient;
use super::permissions::RequiredSubjects;
use super::stream_spec::StreamSpec;
use super::{duplicate_window_upgrade, provision};
use crate::broker::{BrokerError, Check, Result};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;

pub async fn inspect(
    client: &NatsClient,
    config: &BrokerConfig,
    destinations: &[Destination],
) -> Result<Vec<Check>> {
    let mut checks = vec![Check {
        subject: "JetStream".into(),
        outcome: Ok(format!("NATS {}", client.core.server_info().version)),
    }];
    let (mut specs, mut must_create) = (StreamSpec::all(config, destinations), false);
    for spec in &mut specs {
        let outcomes = match provision::find(client, spec).await {
            Ok(Some(mut info)) => {
                if duplicate_window_upgrade::would_widen(config, spec, &info).await {
                    info.config.duplicate_window = spec.duplicate_window();
                }
                // The permissions must name the stream that exists.
                spec.name.clone_from(&info.config.name);
                match spec.warnings(&info) {
                    none if none.is_empty() => vec![Ok(format!("stream {}", spec.name))],
                    warnings => warnings.into_iter().map(Err).collect(),
                }
            }
            Ok(None) if config.create => {
                must_create = true;
                vec![Ok(format!("stream {} will be created", spec.name))]
            }
            Ok(None) => vec![Err(provision::missing(config, spec).problem())],
            Err(BrokerError::Setup(problem)) if client.latch.check().is_ok() => vec![Err(problem)],
            Err(error) => return Err(error),
        };
        checks.extend(
            outcomes
                .into_iter()
                .map(|outcome| Check { subject: format!("subject {}", spec.filter), outcome }),
        );
    }
    checks.push(Check {
        subject: "permissions".into(),
        outcome: RequiredSubjects::new(&specs, must_create).check(config).await,
    });
    Ok(checks)
}
