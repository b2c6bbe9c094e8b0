//! A TLS terminator in front of the simulator, like the CDN in front of Relay.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{BridgeSetup, Certificates};

#[derive(Clone)]
pub struct TlsTerminator {
    acceptor: TlsAcceptor,
    relay: SocketAddr,
}

impl TlsTerminator {
    /// It offers HTTP/2 and HTTP/1.1, and the simulator speaks both.
    pub fn new(certificates: &Certificates, relay: SocketAddr) -> Self {
        relay_bridge::internals::util::tls::choose_provider();
        let certificate = CertificateDer::from_pem_file(&certificates.server.cert).unwrap();
        let key = PrivateKeyDer::from_pem_file(&certificates.server.key).unwrap();
        let provider = CryptoProvider::get_default().unwrap().clone();
        let config = ServerConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_no_client_auth();
        let mut config = config.with_single_cert(vec![certificate], key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Self { acceptor: Arc::new(config).into(), relay }
    }

    pub async fn serve(self, client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let mut client = self.acceptor.accept(client).await?;
        let mut relay = TcpStream::connect(self.relay).await?;
        relay.set_nodelay(true)?;
        copy_bidirectional(&mut client, &mut relay).await.map(drop)
    }
}

impl BridgeSetup {
    /// Makes the bridge reach `relay` over HTTPS. The listener lasts as long as the runtime.
    pub async fn over_https(self, certificates: &Certificates, relay: SocketAddr) -> Self {
        let front = TlsTerminator::new(certificates, relay);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(front.clone().serve(client));
            }
        });
        self.env("RELAY_API_URL", url)
            .env("NO_PROXY", "127.0.0.1")
            .set("relay.ca_file", certificates.ca.display())
    }
}
