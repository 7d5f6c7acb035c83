//! Requests to the Hub about one repository.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use chrono::{DateTime, Utc};
use iri_string::percent_encode::PercentEncodedForUri as Encoded;
use iri_string::types::{UriAbsoluteString, UriReferenceStr};
use mlxcel_base::{Error, ErrorKind, Result};
use serde::Deserialize;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::name::is_commit;
use crate::retry::{Failure, Retries};
use crate::{HubName, environment};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 10;

#[derive(Clone)]
pub(crate) struct Client {
    agent: Agent,
    endpoint: UriAbsoluteString,
    token: Option<String>,
    name: HubName,
    metadata_timeout: Duration,
    pub download_timeout: Duration,
    /// Whether the Hub has answered this client or a clone of it.
    has_answered: Arc<AtomicBool>,
    /// Whether a cached copy can stand in if the Hub does not answer.
    pub has_stand_in: bool,
}

/// The Hub's answer to a HEAD request for a file.
pub(crate) struct Metadata {
    /// The revision that was asked for, and the commit that the Hub resolved it to.
    pub revision: String,
    pub commit: String,
    /// The file's name among the cache's blobs. On the Hub it is a hash of the content.
    pub etag: String,
    pub size: Option<u64>,
}

pub(crate) enum Lookup {
    Found(Metadata),
    /// The file does not exist. `commit` is the commit that lacks it, if the Hub says.
    Absent {
        commit: Option<String>,
    },
}

impl Client {
    /// Fails if the environment forbids requests.
    pub fn new(name: &HubName) -> Result<Self> {
        if let Some(variable) = environment::offline_variable() {
            let message = format!("{name} is not wholly in the cache, and {variable} is set");
            return Err(Error::new(ErrorKind::Download, message));
        }
        let endpoint = environment::endpoint();
        let endpoint = (endpoint.parse::<UriAbsoluteString>().ok())
            .filter(|address| ["http", "https"].contains(&address.scheme_str()))
            .ok_or_else(|| {
                Error::input(format!("HF_ENDPOINT is `{endpoint}`, which is no http(s) address"))
            })?;
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(
                rustls::crypto::aws_lc_rs::default_provider(),
            ));
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("mlxcel/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .build()
            .new_agent();
        Ok(Self {
            agent,
            endpoint,
            token: environment::token()?,
            name: name.clone(),
            metadata_timeout: environment::metadata_timeout()?,
            download_timeout: environment::download_timeout()?,
            has_answered: Arc::default(),
            has_stand_in: false,
        })
    }

    /// The commit that the revision points to now.
    pub fn current_commit(&self) -> Result<String> {
        match self.ask(&self.name.revision, "config.json", &self.name.to_string())? {
            Lookup::Found(metadata) => Ok(metadata.commit),
            Lookup::Absent { .. } if self.is_adapter() => Err(Error::input(format!(
                "{} is an adapter, not a model; download its folder, name its base as the model, \
                 and pass the folder with --adapter-path",
                self.name
            ))),
            Lookup::Absent { .. } => Err(self.not_a_model()),
        }
    }

    fn is_adapter(&self) -> bool {
        let lookup = self.head(&self.name.revision, "adapter_config.json", self.metadata_timeout);
        matches!(lookup, Ok(Lookup::Found(_)))
    }

    /// Asks for a file of `commit`. The revision's name is tried first, because a simple mirror
    /// knows no commit hashes.
    pub fn look_up(&self, commit: &str, file: &str) -> Result<Lookup> {
        let ask = |revision: &str| self.ask(revision, file, &self.describe(file));
        let is_of_another = |lookup: &Lookup| match lookup {
            Lookup::Found(metadata) => metadata.commit != commit,
            Lookup::Absent { commit: stated } => stated.as_ref().is_some_and(|one| one != commit),
        };
        let by_name = ask(&self.name.revision)?;
        if !is_of_another(&by_name) {
            return Ok(by_name);
        }
        match (by_name, ask(commit)) {
            // A simple mirror has no file at all under a hash, and says so without naming a commit.
            (Lookup::Found(_), Ok(Lookup::Absent { commit: None })) => Err(self.gone(commit)),
            (_, Ok(lookup)) if is_of_another(&lookup) => Err(self.gone(commit)),
            (_, Err(error)) if error.kind() == ErrorKind::NotFound => Err(self.gone(commit)),
            (_, lookup) => lookup,
        }
    }

    /// Describes a file, with retries. The first request gets few, since a failure then most likely
    /// means that the machine is offline, and none if a cached copy can stand in.
    fn ask(&self, revision: &str, file: &str, subject: &str) -> Result<Lookup> {
        let timeout = self.metadata_timeout;
        let attempt = |retries: &mut Retries| self.head(revision, file, retries.timeout());
        let lookup = if self.has_answered.load(Ordering::Relaxed) {
            Retries::new(timeout).run(subject, attempt)
        } else if self.has_stand_in {
            self.head(revision, file, timeout).map_err(|failure| failure.into_error(subject))
        } else {
            Retries::for_first_request(timeout).run(subject, attempt)
        }?;
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(lookup)
    }

    /// The names of all the files of `commit`.
    pub fn list(&self, commit: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            siblings: Vec<File>,
        }
        #[derive(Deserialize)]
        struct File {
            rfilename: String,
        }
        let path = format!("api/models/{}/revision/{commit}", self.name.id);
        Retries::new(self.metadata_timeout).run(&self.describe("the list of files"), |retries| {
            let mut response = self.send(&Method::GET, &path, 0, retries.timeout())?;
            self.check_status(&response)?;
            let body = response.body_mut().read_to_vec().map_err(network_failure)?;
            let listing: Listing = serde_json::from_slice(&body)
                .map_err(|error| Failure::Corrupt(error.to_string()))?;
            Ok(listing.siblings.into_iter().map(|file| file.rfilename).collect())
        })
    }

    /// Asks for a file from byte `from` on. Returns the byte that the body starts at, which is 0
    /// if the server takes no ranges.
    pub fn get(
        &self,
        revision: &str,
        file: &str,
        from: u64,
        timeout: Duration,
    ) -> Result<(u64, Body), Failure> {
        let response = self.send(&Method::GET, &self.path_of(revision, file), from, timeout)?;
        let starts_there = header(&response, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {from}-")));
        match response.status() {
            StatusCode::PARTIAL_CONTENT if starts_there => Ok((from, response.into_body())),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                Err(Failure::Corrupt("the server did not send the bytes asked for".into()))
            }
            _ => self.check_status(&response).map(|()| (0, response.into_body())),
        }
    }

    pub fn describe(&self, file: &str) -> String {
        format!("{file} of {}", self.name)
    }

    fn head(&self, revision: &str, file: &str, timeout: Duration) -> Result<Lookup, Failure> {
        let response = self.send(&Method::HEAD, &self.path_of(revision, file), 0, timeout)?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        let commit = commit.map(str::to_owned);
        let code = header(&response, "x-error-code");
        if response.status() == StatusCode::NOT_FOUND && code.is_none_or(|c| c == "EntryNotFound") {
            return Ok(Lookup::Absent { commit });
        }
        if !response.status().is_redirection() {
            self.check_status(&response)?;
        }
        let first_of =
            |names: [&str; 2]| names.into_iter().find_map(|name| header(&response, name));
        let etag = first_of(["x-linked-etag", "etag"])
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| !etag.is_empty() && !etag.starts_with('.') && !etag.contains('/'));
        // A redirect's content length is that of its own short body, not of the file.
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        match (commit, etag) {
            (Some(commit), Some(etag)) => Ok(Lookup::Found(Metadata {
                revision: revision.into(),
                commit,
                etag: etag.into(),
                size,
            })),
            _ => Err(self.refusal(
                "the answer names no commit or no hash, so it is not the Hub's; check HF_ENDPOINT, \
                 and whether the network wants a sign-in",
            )),
        }
    }

    fn path_of(&self, revision: &str, file: &str) -> String {
        let revision = Encoded::from_path_segment(revision);
        format!("{}/resolve/{revision}/{}", self.name.id, Encoded::from_path(file))
    }

    /// Sends a request and follows its redirects. ureq cannot be left to do that: the token must go
    /// to the Hub alone, and the Hub describes a large file in the redirect to its storage.
    fn send(
        &self,
        method: &Method,
        path: &str,
        from: u64,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let mut url = self.endpoint.clone();
        let mut location = format!("{url}/{path}");
        for _ in 0..=MOST_REDIRECTS {
            url = UriReferenceStr::new(&location)
                .map(|reference| reference.resolve_against(&url).to_string())
                .and_then(|target| target.parse())
                .map_err(|_| {
                    self.refusal("the server redirects to something that is no address")
                })?;
            let response =
                self.send_once(method, &url, from, timeout).map_err(|error| match error {
                    ureq::Error::Io(cause)
                        if cause.get_ref().is_some_and(|e| e.is::<rustls::Error>()) =>
                    {
                        self.refusal(&format!(
                            "{cause}; check the system's certificates and its clock"
                        ))
                    }
                    other => network_failure(other),
                })?;
            let is_described = method == Method::HEAD && describes_file(&response, &url);
            match header(&response, "location") {
                Some(next) if response.status().is_redirection() && !is_described => {
                    location = next.into();
                }
                _ => return Ok(response),
            }
        }
        Err(self.refusal("the server redirects in a circle"))
    }

    fn send_once(
        &self,
        method: &Method,
        url: &UriAbsoluteString,
        from: u64,
        timeout: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        let is_hub = url.scheme_str() == self.endpoint.scheme_str()
            && url.authority_str() == self.endpoint.authority_str();
        if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let request = (self.agent.configure_request(request.body(())?))
            .timeout_resolve(Some(timeout.min(CONNECT_TIMEOUT)))
            .timeout_connect(Some(timeout.min(CONNECT_TIMEOUT)))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout))
            .build();
        self.agent.run(request)
    }

    fn check_status(&self, response: &Response<Body>) -> Result<(), Failure> {
        let name = &self.name;
        let error = match (response.status().as_u16(), header(response, "x-error-code")) {
            (200, _) => return Ok(()),
            (status @ (408 | 429 | 500..), _) => {
                let limit = header(response, "ratelimit").filter(|_| status == 429);
                let retry_after = (limit.and_then(parse_rate_limit))
                    .or_else(|| header(response, "retry-after").and_then(parse_retry_after));
                return Err(Failure::Busy { status, retry_after });
            }
            (_, Some("RevisionNotFound")) => Error::new(
                ErrorKind::NotFound,
                format!("{} has no branch, tag or commit `{}`", name.id, name.revision),
            ),
            (404, Some("RepoNotFound")) => self.not_a_model(),
            (401 | 403, _) => Error::new(
                ErrorKind::Download,
                format!(
                    "{name} is not a folder, and the Hub refused it: it is misspelt, private or \
                     gated\ncheck the name, or accept its licence and set HF_TOKEN"
                ),
            ),
            (status, _) => {
                return Err(self.refusal(&format!("the Hub answers with status {status}")));
            }
        };
        Err(error.into())
    }

    fn not_a_model(&self) -> Error {
        let message = format!(
            "{} is neither a folder nor a Hub model with a config.json; check the spelling (GGUF \
             repositories have none, and are not supported)",
            self.name
        );
        Error::new(ErrorKind::NotFound, message)
    }

    fn gone(&self, commit: &str) -> Error {
        let name = &self.name;
        let message = format!(
            "the cache has only a part of {name}, and the Hub no longer serves its commit \
             {commit:.8}\n`mlxcel models pull {name}` fetches the newest"
        );
        Error::new(ErrorKind::Download, message)
    }

    fn refusal(&self, reason: &str) -> Failure {
        Error::new(ErrorKind::Download, format!("cannot download {}: {reason}", self.name)).into()
    }
}

pub(crate) fn network_failure(error: ureq::Error) -> Failure {
    Failure::Network(match error {
        ureq::Error::Timeout(_) => "the Hub does not answer".into(),
        ureq::Error::Io(cause) => cause.to_string(),
        other => other.to_string(),
    })
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Whether a redirect from `url` already has the file's commit and hash. The storage server that it
/// leads to would not know the commit.
fn describes_file(response: &Response<Body>, url: &UriAbsoluteString) -> bool {
    let has = |name| header(response, name).is_some();
    let host = header(response, "location")
        .and_then(|location| UriReferenceStr::new(location).ok()?.authority_str());
    let leaves_host = host.is_some() && host != url.authority_str();
    has("x-repo-commit")
        && (has("x-linked-etag") || has("etag") && (leaves_host || has("x-linked-size")))
}

/// How long until every used-up quota is renewed. `"api";r=0;t=55` has no request left for 55
/// seconds.
fn parse_rate_limit(value: &str) -> Option<Duration> {
    let wait = |quota: &str| {
        let number = |key: &str| {
            let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u64>().ok()
        };
        number("t").filter(|_| number("r") == Some(0))
    };
    // The Hub rounds the seconds down, so one more is added.
    Some(Duration::from_secs(value.split(',').filter_map(wait).max()?.saturating_add(1)))
}

/// `Retry-After` is a number of seconds or a date.
fn parse_retry_after(value: &str) -> Option<Duration> {
    value
        .parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| (DateTime::parse_from_rfc2822(value).ok()?.to_utc() - Utc::now()).to_std().ok())
}
