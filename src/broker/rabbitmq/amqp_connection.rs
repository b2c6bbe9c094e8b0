//! One AMQP connection, with a handle on its socket so that it can be aborted at once.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use lapin::options::ConfirmSelectOptions;
use lapin::tcp::{AsyncTcpStream, OwnedIdentity, OwnedTLSConfig};
use lapin::uri::{AMQPUri, SASLMechanism};
use lapin::{Channel, Connection, ConnectionProperties};
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tokio::time::timeout;

use super::error::io_failed;
use super::frame_sanitizer::FrameSanitizer;
use super::reactor;
use crate::broker::{BrokerError, Result};
use crate::config::{BrokerConfig, TlsConfig};

/// Either side gives up on the other after two or three of these.
const HEARTBEAT_SECONDS: u16 = 3;
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct AmqpConnection {
    pub inner: Connection,
    socket: SocketHandle,
}

/// Shuts the socket down when dropped. lapin's own close would first send all that it has queued,
/// and would wait for a silent peer.
struct SocketHandle(TcpStream);

impl SocketHandle {
    fn abort(&self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

impl Drop for SocketHandle {
    fn drop(&mut self) {
        self.abort();
    }
}

impl AmqpConnection {
    pub async fn open(config: &BrokerConfig, server: &str, purpose: &str) -> Result<Self> {
        let (host, port) = host_and_port(server).ok_or_else(|| {
            BrokerError::setup(format!("`{server}` is no host and port"), "Correct `broker.url`.")
        })?;
        let runtime = lapin::runtime::default_runtime()?;
        let address = runtime.to_socket_addrs((host.to_owned(), port));
        let connected = AsyncTcpStream::connect(&runtime, address).await;
        let mut stream = connected.map_err(BrokerError::unavailable)?;
        let AsyncTcpStream::Plain(plain) = &stream else {
            return Err(BrokerError::unavailable("the socket is out of reach"));
        };
        let socket = configure_socket(plain.get_ref()).map_err(BrokerError::unavailable)?;
        if let Some(tls) = &config.tls {
            let tls = read_tls(tls).await?;
            let secured = stream.into_tls(host, tls.as_ref()).await;
            stream = secured.map_err(|error| io_failed(&error))?;
        }

        let stream = Mutex::new(Some(AsyncTcpStream::Plain(FrameSanitizer::new(stream))));
        let hand_over = async move |_, _| {
            let stream = stream.lock().take();
            stream.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected).into())
        };
        let name = format!("relay-bridge {} {purpose}", config.prefix);
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let connection =
            Connection::connector(login_uri(config), reactor::runtime(), hand_over, properties);
        let inner = connection.await?;
        Ok(Self { inner, socket })
    }

    pub async fn channel(&self) -> Result<Channel> {
        Ok(self.inner.create_channel().await?)
    }

    /// A channel with publisher confirms.
    pub async fn confirm_channel(&self) -> Result<Channel> {
        let (channel, options) = (self.channel().await?, ConfirmSelectOptions::default());
        channel.confirm_select(options).await?;
        Ok(channel)
    }

    /// Sends what is queued and closes gracefully, if the server answers in time.
    pub async fn close(&self) {
        let close = self.inner.close(200, "OK".into());
        timeout(CLOSE_TIMEOUT, close).await.ok();
        self.abort();
    }

    pub fn abort(&self) {
        self.socket.abort();
    }
}

fn host_and_port(server: &str) -> Option<(&str, u16)> {
    let (host, port) = server.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']), port.parse().ok()?))
}

fn configure_socket(stream: &tokio::net::TcpStream) -> io::Result<SocketHandle> {
    stream.set_nodelay(true)?;
    // Otherwise the kernel goes on delivering a closed session's writes for minutes.
    stream.set_zero_linger()?;
    Ok(SocketHandle(stream.as_fd().try_clone_to_owned()?.into()))
}

fn login_uri(config: &BrokerConfig) -> AMQPUri {
    let mut uri = AMQPUri::default();
    uri.vhost.clone_from(&config.path);
    uri.query.heartbeat = Some(HEARTBEAT_SECONDS);
    let has_certificate = config.tls.iter().any(|tls| tls.cert_file.is_some());
    match &config.username {
        Some(username) => uri.authority.userinfo.username.clone_from(username),
        None if has_certificate => uri.query.auth_mechanism = Some(SASLMechanism::External),
        None => {}
    }
    if let Some(password) = &config.password {
        uri.authority.userinfo.password = password.current().expose_secret().to_owned();
    }
    uri
}

async fn read_tls(tls: &TlsConfig) -> Result<OwnedTLSConfig> {
    let mut config = OwnedTLSConfig::default();
    if let Some(ca) = &tls.ca_file {
        config.cert_chain = Some(read_pem(ca).await?);
    }
    if let (Some(cert), Some(key)) = (&tls.cert_file, &tls.key_file) {
        config.identity = Some(OwnedIdentity::PKCS8 {
            pem: read_pem(cert).await?.into(),
            key: read_pem(key).await?.into(),
        });
    }
    Ok(config)
}

async fn read_pem(path: &Path) -> Result<String> {
    let text = tokio::fs::read_to_string(path).await.map_err(|error| {
        BrokerError::setup(
            format!("Cannot read {}: {error}", path.display()),
            "Point `broker.tls` at readable PEM files.",
        )
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
