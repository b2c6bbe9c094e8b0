//! A throwaway certificate authority, with a server and a client certificate, as PEM files.

use std::{fs, path::PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use tempfile::TempDir;

/// The files last until this is dropped.
pub struct Certificates {
    pub ca: PathBuf,
    /// For `localhost` and `127.0.0.1`.
    pub server: CertificateFiles,
    /// Its subject is `CN=` [`Certificates::CLIENT_NAME`].
    pub client: CertificateFiles,
    _folder: TempDir,
}

pub struct CertificateFiles {
    pub cert: PathBuf,
    /// PKCS #8, unencrypted.
    pub key: PathBuf,
    /// Both in one file, as Kafka's `ssl.keystore.type=PEM` wants them.
    pub key_and_cert: PathBuf,
}

impl Certificates {
    pub const CLIENT_NAME: &str = "relay-bridge";

    pub fn generate() -> Self {
        let folder = TempDir::new().unwrap();
        let write = |name: &str, pem: &str| {
            let path = folder.path().join(name);
            fs::write(&path, pem).unwrap();
            path
        };

        let mut authority = named("Test authority", &[]);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();

        let issue = |name: &str, hosts: &[&str], purpose| {
            let mut params = named(name, hosts);
            params.extended_key_usages = vec![purpose];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate().unwrap();
            let cert = params.signed_by(&key, &authority).unwrap().pem();
            let key = key.serialize_pem();
            CertificateFiles {
                cert: write(&format!("{name}.crt"), &cert),
                key: write(&format!("{name}.key"), &key),
                key_and_cert: write(&format!("{name}.pem"), &(key + &cert)),
            }
        };

        Self {
            ca: write("ca.crt", &authority.pem()),
            server: issue(
                "localhost",
                &["localhost", "127.0.0.1"],
                ExtendedKeyUsagePurpose::ServerAuth,
            ),
            client: issue(Self::CLIENT_NAME, &[], ExtendedKeyUsagePurpose::ClientAuth),
            _folder: folder,
        }
    }
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}
