//! A small certificate authority. Public ones do not issue certificates for clients.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use x509_parser::pem::parse_x509_pem;

use crate::tls::Peer;

/// A certificate must work at once on a machine whose clock is behind.
const BACKDATING: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub enum AuthorityError {
    #[error(transparent)]
    Unusable(#[from] rcgen::Error),
    #[error("the key is not the certificate's")]
    WrongKey,
}

/// A certificate and its private key, both in PEM form.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

/// A certificate authority that signs server and client certificates.
pub struct Authority(Issuer<'static, KeyPair>);

impl Authority {
    pub fn create(lifetime: Duration) -> Result<Issued, AuthorityError> {
        let mut params = params("llmgw CA", Vec::new(), lifetime)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = new_key()?;
        Ok(Issued { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    pub fn open(own: &Issued) -> Result<Self, AuthorityError> {
        let issuer = Issuer::from_ca_cert_pem(&own.certificate, KeyPair::from_pem(&own.key)?)?;
        let (_, pem) =
            parse_x509_pem(own.certificate.as_bytes()).map_err(|_| rcgen::Error::CouldNotParseCertificate)?;
        let certificate = pem.parse_x509().map_err(|_| rcgen::Error::CouldNotParseCertificate)?;
        if *certificate.public_key().subject_public_key.data != *issuer.key().public_key_raw() {
            return Err(AuthorityError::WrongKey);
        }
        Ok(Self(issuer))
    }

    /// Issues a server certificate. `hosts` are all the names and addresses that clients dial.
    pub fn issue_server(&self, hosts: Vec<String>, lifetime: Duration) -> Result<Issued, AuthorityError> {
        self.sign(params("llmgw controller", hosts, lifetime)?, ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn issue_client(&self, holder: &Peer, lifetime: Duration) -> Result<Issued, AuthorityError> {
        let mut params = params(&holder.name, Vec::new(), lifetime)?;
        params.distinguished_name.push(DnType::OrganizationalUnitName, holder.role.to_string());
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn sign(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Result<Issued, AuthorityError> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![usage];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        Ok(Issued { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}

/// Envoy, as a client, refuses a certificate on any other curve.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn params(name: &str, hosts: Vec<String>, lifetime: Duration) -> Result<CertificateParams, AuthorityError> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let now = SystemTime::now();
    params.not_before = (now - BACKDATING).into();
    params.not_after = (now + lifetime).into();
    Ok(params)
}
