//! The shared brokers as containers: one of each kind for the whole test process.

use std::{
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::OnceLock,
};

use testcontainers::{
    Container, GenericImage, ImageExt, TestcontainersError,
    core::{IntoContainerPort, WaitFor},
    runners::SyncRunner,
};

use super::{Kind, TEST_TIMEOUT, ports::free_port};

struct Running {
    url: String,
    _container: Container<GenericImage>,
    _remover: Child,
}

/// Starts the container on first use. Blocks.
pub(super) fn url(kind: Kind) -> Result<String, String> {
    static RUNNING: [OnceLock<Result<Running, String>>; 3] = [const { OnceLock::new() }; 3];
    let running =
        RUNNING[kind as usize].get_or_init(|| start(kind).map_err(|error| error.to_string()));
    running.as_ref().map(|running| running.url.clone()).map_err(String::clone)
}

fn start(kind: Kind) -> Result<Running, TestcontainersError> {
    // Chosen here, not by Docker, because Kafka has to advertise it.
    let port = free_port();
    let image = |name, tag, ready: &str, inner_port: u16| {
        GenericImage::new(name, tag)
            .with_wait_for(WaitFor::message_on_either_std(ready))
            .with_mapped_port(port, inner_port.tcp())
            .with_startup_timeout(TEST_TIMEOUT)
    };
    let request = match kind {
        Kind::Kafka => kafka_settings(port).into_iter().fold(
            image("apache/kafka", "4.4.0", "Kafka Server started", 9092),
            |request, (name, value)| request.with_env_var(format!("KAFKA_{name}"), value),
        ),
        Kind::Nats => image("nats", "2.15.3", "Server is ready", 4222).with_cmd(["--jetstream"]),
        Kind::RabbitMq => image("rabbitmq", "4.2.5", "Server startup complete", 5672),
        Kind::Sqlite => unreachable!("SQLite has no server"),
    };
    let container = request.start()?;
    Ok(Running {
        url: kind.url([port]),
        _remover: remove_at_exit(container.id())?,
        _container: container,
    })
}

fn kafka_settings(port: u16) -> Vec<(&'static str, String)> {
    let advertised = format!("CLIENT://127.0.0.1:{port},INTERNAL://localhost:9094");
    [
        ("NODE_ID", "1"),
        ("PROCESS_ROLES", "broker,controller"),
        ("CONTROLLER_QUORUM_VOTERS", "1@localhost:9093"),
        ("CONTROLLER_LISTENER_NAMES", "CONTROLLER"),
        ("INTER_BROKER_LISTENER_NAME", "INTERNAL"),
        ("LISTENERS", "CLIENT://:9092,CONTROLLER://:9093,INTERNAL://:9094"),
        ("ADVERTISED_LISTENERS", &advertised),
        (
            "LISTENER_SECURITY_PROTOCOL_MAP",
            "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT",
        ),
        ("OFFSETS_TOPIC_REPLICATION_FACTOR", "1"),
        ("TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1"),
        ("TRANSACTION_STATE_LOG_MIN_ISR", "1"),
        ("GROUP_INITIAL_REBALANCE_DELAY_MS", "0"),
    ]
    .map(|(name, value)| (name, value.to_owned()))
    .into()
}

/// A static is never dropped, so the container is removed by a shell that waits for its standard
/// input to close. Its own process group keeps Ctrl-C from ending it first.
fn remove_at_exit(id: &str) -> std::io::Result<Child> {
    Command::new("sh")
        .args(["-c", r#"read _; docker rm --force --volumes "$0""#, id])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
}
