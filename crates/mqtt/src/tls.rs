//! TLS 1.2 and 1.3, and the user that a client certificate names.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    RootCertStore, ServerConfig,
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
            .map_err(|error| TlsError::new(key, format!("it does not work with {}: {error}", certificate.display())))?;
        Ok(Self(config.into()))
    }

    /// Also returns the user that the client's certificate names, if it needed one.
    pub(crate) async fn accept(&self, stream: TcpStream) -> io::Result<(TlsStream<TcpStream>, Option<String>)> {
        let acceptor = TlsAcceptor::from(self.0.clone());
        let stream = acceptor.accept_with(stream, |session| session.set_buffer_limit(Some(UNSENT_BYTES))).await?;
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
