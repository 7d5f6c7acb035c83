//! Asks a server that is running.

use std::fmt;
use std::io::ErrorKind;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

/// Long enough for a large model to be dropped.
const TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Where a server listens, and its key.
#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The server's address
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,

    /// The server's port
    #[arg(long, default_value_t = 8080)]
    pub port: u16,

    /// The server's key, if it has one
    #[arg(long, value_name = "KEY", env = "MLXCEL_API_KEY", hide_env_values = true,
        value_parser = NonEmptyStringValueParser::new())]
    pub api_key: Option<String>,
}

impl ServerArgs {
    pub fn client(&self) -> Client {
        let Self { host, port, api_key } = self;
        let is_ipv6 = host.parse::<std::net::Ipv6Addr>().is_ok();
        let host = if is_ipv6 { format!("[{host}]") } else { host.clone() };
        Client::new(format!("http://{host}:{port}"), api_key.clone())
    }
}

pub struct Client {
    agent: Agent,
    url: String,
    api_key: Option<String>,
}

#[derive(Debug)]
pub enum ClientError {
    /// Nothing listens at this URL.
    NoServer(String),
    /// Another program listens at this URL.
    NotMlxcel(String),
    Refused {
        status: u16,
        message: String,
    },
    Failed(String, ureq::Error),
}

impl Client {
    pub fn new(url: String, api_key: Option<String>) -> Self {
        // The key must reach neither a proxy nor the target of a redirect.
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(TIMEOUT));
        Self { agent: config.build().into(), url, api_key }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn api_key(&self) -> Option<&str> {
        self.api_key.as_deref()
    }

    pub fn get(&self, path: &str) -> Result<Value, ClientError> {
        self.read(self.with_key(self.agent.get(format!("{}{path}", self.url()))).call())
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Value, ClientError> {
        let request = self.with_key(self.agent.post(format!("{}{path}", self.url())));
        self.read(request.content_type("application/json").send(body.to_string()))
    }

    fn with_key<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match self.api_key() {
            Some(key) => request.header("authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    fn read(&self, reply: Result<Response<Body>, ureq::Error>) -> Result<Value, ClientError> {
        let failed = |error| match error {
            ureq::Error::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
                ClientError::NoServer(self.url.clone())
            }
            ureq::Error::Protocol(_) => ClientError::NotMlxcel(self.url.clone()),
            error => ClientError::Failed(self.url.clone(), error),
        };
        let mut reply = reply.map_err(failed)?;
        let body = reply.body_mut().read_to_vec().map_err(failed)?;
        // Every reply of mlxcel's has its request's id under these two names.
        let is_ours = ["x-request-id", "request-id"].map(|name| reply.headers().contains_key(name));
        let body = serde_json::from_slice::<Value>(&body).ok().filter(|_| is_ours == [true; 2]);
        let body = body.ok_or_else(|| ClientError::NotMlxcel(self.url.clone()))?;
        if reply.status().is_success() {
            return Ok(body);
        }
        let message = body["error"]["message"].as_str().or(body["error"].as_str());
        let message = message.unwrap_or_default().into();
        Err(ClientError::Refused { status: reply.status().as_u16(), message })
    }
}

impl fmt::Display for ClientError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoServer(url) => write!(
                formatter,
                "no server runs at {url}; start one with `mlxcel serve`, or pass its --host and --port"
            ),
            Self::NotMlxcel(url) => {
                write!(
                    formatter,
                    "the program at {url} is not mlxcel's server; pass another --port"
                )
            }
            Self::Refused { status: 401, message } => {
                write!(formatter, "{message}; pass the server's --api-key, or set MLXCEL_API_KEY")
            }
            Self::Refused { message, .. } => formatter.write_str(message),
            Self::Failed(url, error) => {
                write!(formatter, "cannot ask the server at {url}: {error}")
            }
        }
    }
}

impl std::error::Error for ClientError {}
