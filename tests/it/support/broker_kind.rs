//! The kinds of broker, and running one test against each.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Kafka,
    Nats,
    RabbitMq,
    Sqlite,
}

impl Kind {
    /// The URL that the bridge takes for an unsecured server on these loopback ports.
    pub fn url(self, ports: impl IntoIterator<Item = u16>) -> String {
        let start = match self {
            Kind::Kafka => "kafka://",
            Kind::Nats => "nats://",
            Kind::RabbitMq => "amqp://guest:guest@",
            Kind::Sqlite => panic!("SQLite has no server"),
        };
        let hosts: Vec<_> = ports.into_iter().map(|port| format!("127.0.0.1:{port}")).collect();
        format!("{start}{}", hosts.join(","))
    }
}

/// Turns each `async fn name(kind: Kind)` into `name::{kafka, nats, rabbitmq, sqlite}`.
macro_rules! on_every_broker {
    ($($name:ident),+ $(,)?) => {
        $($crate::support::on_every_server!(@tests $name,
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn sqlite() {
                super::$name($crate::support::Kind::Sqlite).await;
            }
        );)+
    };
}

/// Turns each `async fn name(kind: Kind)` into `name::{kafka, nats, rabbitmq}`.
macro_rules! on_every_server {
    (@tests $name:ident $(, $more:item)?) => {
        mod $name {
            $crate::support::on_every_server!(@test $name, kafka, Kafka, "needs Kafka");
            $crate::support::on_every_server!(@test $name, nats, Nats, "needs NATS");
            $crate::support::on_every_server!(@test $name, rabbitmq, RabbitMq, "needs RabbitMQ");
            $($more)?
        }
    };
    (@test $name:ident, $test:ident, $kind:ident, $reason:literal) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = $reason]
        async fn $test() {
            super::$name($crate::support::Kind::$kind).await;
        }
    };
    ($($name:ident),+ $(,)?) => {
        $($crate::support::on_every_server!(@tests $name);)+
    };
}

pub(crate) use {on_every_broker, on_every_server};
