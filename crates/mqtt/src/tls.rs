//! TLS 1.2 and 1.3, and the user that a client certificate names.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, OtherError, RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    server::WebPkiClientVerifier,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use yasna::tags::{TAG_PRINTABLESTRING, TAG_UTF8STRING};

const COMMON_NAME: [u64; 4] = [2, 5, 4, 3];
/// What rustls may hold for a client that does not read.
const UNSENT_BYTES: usize = 16 * 1024;
/// The usual recipes for MQTT certificates make these, and the library's own error is only a name.
const OLD_VERSION: &str = "the certificate is not X.509 version 3; issue it again with an extension, such as \
                           basicConstraints=CA:false in the -extfile of `openssl x509 -req`";

#[derive(Clone, Debug)]
pub struct Tls(Arc<ServerConfig>);

/// It never quotes a file, which may hold a key.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", file.display())]
pub struct TlsError {
    pub file: PathBuf,
    problem: String,
}

impl Tls {
    /// Reads PEM files. With `client_ca`, every client needs a certificate that one of those authorities signed.
    pub fn load(certificate: &Path, key: &Path, client_ca: Option<&Path>) -> Result<Self, TlsError> {
        let provider = Arc::new(default_provider());
        let verifier = match client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(file) => {
                let mut roots = RootCertStore::empty();
                for authority in read_certificates(file)? {
                    roots.add(authority).map_err(|error| TlsError::new(file, error))?;
                }
                let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
                builder.build().map_err(|error| TlsError::new(file, error))?
            }
        };
        let chain = read_certificates(certificate)?;
        let private = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, "unencrypted key", error))?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, private))
            .map_err(|error| match is_old_version(&error) {
                true => TlsError::new(certificate, OLD_VERSION),
                false => TlsError::new(key, format!("it does not work with {}: {error}", certificate.display())),
            })?;
        Ok(Self(config.into()))
    }

    /// Also returns the user that the client's certificate names, if it needed one.
    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<(TlsStream<TcpStream>, Option<String>)> {
        let acceptor = TlsAcceptor::from(self.0.clone());
        let stream = acceptor.accept_with(stream, |session| session.set_buffer_limit(Some(UNSENT_BYTES))).await;
        let stream = stream.map_err(|error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(cause) if is_old_version(cause) => io::Error::other(OLD_VERSION),
            _ => error,
        })?;
        let user = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(|certificate| {
            common_name(certificate).ok_or_else(|| io::Error::other("its certificate needs exactly one common name"))
        });
        Ok((stream, user.transpose()?))
    }
}

impl TlsError {
    fn new(file: &Path, problem: impl ToString) -> Self {
        Self { file: file.to_owned(), problem: problem.to_string() }
    }
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| unreadable(file, "certificate", error))
}

fn unreadable(file: &Path, what: &str, error: pem::Error) -> TlsError {
    match error {
        pem::Error::Io(error) => TlsError::new(file, error),
        _ => TlsError::new(file, format!("it holds no {what} in PEM format")),
    }
}

fn is_old_version(error: &rustls::Error) -> bool {
    let rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(cause))) = error else { return false };
    matches!(cause.downcast_ref(), Some(webpki::Error::UnsupportedCertVersion))
}

fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    // webpki gives the subject without its outer SEQUENCE.
    let subject = yasna::construct_der(|der| der.write_sequence(|parts| parts.next().write_der(certificate.subject())));
    let mut names = Vec::new();
    let mut read_attribute = |attribute: yasna::BERReader<'_, '_>| {
        let (kind, value) = attribute.read_sequence(|it| Ok((it.next().read_oid()?, it.next().read_tagged_der()?)))?;
        if kind.components()[..] == COMMON_NAME {
            names.push(value);
        }
        Ok(())
    };
    yasna::parse_ber(&subject, |der| der.read_sequence_of(|part| part.read_set_of(&mut read_attribute))).ok()?;
    let [name] = &names[..] else { return None };
    let text =
        str::from_utf8(name.value()).ok().filter(|_| [TAG_UTF8STRING, TAG_PRINTABLESTRING].contains(&name.tag()));
    text.filter(|text| !text.is_empty() && !text.contains(char::is_control)).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use rustls::server::ParsedCertificate;

    use super::*;

    #[test]
    fn a_version_1_certificate_is_told_from_a_damaged_one() {
        let is_old = |der: &[u8]| ParsedCertificate::try_from(&der.into()).is_err_and(|error| is_old_version(&error));
        // A serial number with no version before it, and an empty algorithm and signature.
        assert!(is_old(b"\x30\x0a\x30\x03\x02\x01\x01\x30\x00\x03\x01\x00"));
        assert!(!is_old(b"\x30\x00"));
    }
}
