//! Parses a request's method, path and headers, and decides which headers reach the engine.

use llmgw_config::{Settings, settings::Auth};
use percent_encoding::percent_decode_str;

use super::{Caller, Credentials, Labels};
use crate::{
    Api, Dialect, Error,
    error::excerpt,
    trace_context::{PARENT_HEADER, STATE_HEADER, TraceHeaders},
};

/// The length limit for a request id. Behind another gateway, the client may have chosen the id.
const MAX_ID_BYTES: usize = 128;

/// What a request's method and path ask for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Call {
    Infer(Api),
    /// A health check from a load balancer.
    Health,
    ListModels,
    GetModel(String),
    Me,
    /// Shows a claim link's page without redeeming the link, because chat programs open links to preview them.
    ShowClaim,
    Claim {
        token: String,
        /// Set if the request came from the claim page's form rather than from a program.
        form_id: Option<String>,
    },
}

/// The parsed method, path and headers of a request.
#[derive(Debug)]
pub struct Head {
    pub call: Result<Call, Error>,
    /// Set for an inference request, even if it is rejected because of its headers.
    pub api: Option<Api>,
    pub dialect: Dialect,
    pub request_id: String,
    pub caller: Caller,
    pub credentials: Credentials,
    pub labels: Labels,
    /// The path must be replaced for the engine, because the client's has a query or is an alternative spelling.
    pub needs_engine_path: bool,
    pub content_length: Option<usize>,
    pub content_type: String,
    /// Empty while tracing is off.
    pub trace: TraceHeaders,
    /// The headers to remove. Headers can control an engine, so only a few known ones are forwarded.
    pub removed_headers: Vec<String>,
    /// The headers that are forwarded to the engine.
    pub passed: Vec<(String, String)>,
}

impl Head {
    /// `headers` have lower-case names, and include `:method` and `:path`.
    pub fn read(headers: impl IntoIterator<Item = (String, Vec<u8>)>, settings: &Settings) -> Self {
        let max_body = settings.limits.max_request_bytes;
        let mut caller = Caller::anonymous(settings);
        let mut method = String::new();
        let mut target = String::new();
        let mut request_id = String::new();
        let mut removed_headers = Vec::new();
        let mut passed = Vec::new();
        let mut trace = TraceHeaders::default();
        let mut invalid_header = None;
        let mut content_length = None;
        let mut credentials = Credentials::default();
        let mut labels = Labels::default();
        let mut browser = BrowserOrigin::default();
        let mut is_websocket = false;
        let mut content_type = String::new();
        for (name, value) in headers {
            let value =
                String::from_utf8(value).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned());
            match name.as_str() {
                ":method" => method = value,
                ":path" => target = value,
                "x-request-id" => request_id = value[..value.floor_char_boundary(MAX_ID_BYTES)].into(),
                "content-type" => content_type = value,
                "content-encoding" if !value.is_empty() && !value.eq_ignore_ascii_case("identity") => {
                    invalid_header = Some(Error::ContentEncoding(excerpt(&value)));
                }
                "content-length" => {
                    content_length = value.parse().ok();
                    if content_length > Some(max_body.0) {
                        invalid_header = Some(Error::TooLarge(max_body));
                    }
                }
                "authorization" | "x-api-key" if settings.auth.enabled => {
                    credentials.add(&name, &value);
                    removed_headers.push(name);
                }
                "x-llmgw-user" | "x-llmgw-tags" => {
                    if let Err(error) = labels.read_header(&name, &value) {
                        invalid_header = Some(error);
                    }
                    removed_headers.push(name);
                }
                PARENT_HEADER | STATE_HEADER | "accept" | "user-agent" | "anthropic-version" | "anthropic-beta" => {
                    if settings.tracing.endpoint.is_some() && matches!(&*name, PARENT_HEADER | STATE_HEADER) {
                        trace.add(&name, &value);
                    }
                    passed.push((name, value));
                }
                ":authority" => browser.host = value,
                "origin" => {
                    browser.origin = Some(value);
                    removed_headers.push(name);
                }
                "sec-fetch-site" => {
                    browser.is_same_origin = value == "same-origin";
                    removed_headers.push(name);
                }
                // Envoy strips the `Upgrade` header, so a WebSocket handshake is recognised by this one.
                "sec-websocket-key" => is_websocket = true,
                ":scheme" | "x-forwarded-proto" => {}
                _ => {
                    if let Err(error) = caller.read_header(&name, &value, settings) {
                        invalid_header = Some(error);
                    }
                    removed_headers.push(name);
                }
            }
        }
        let path = target.split('?').next().unwrap_or_default();
        let call = if is_websocket { Err(Error::WebSocket) } else { parse_call(&method, &target) };
        let api = if let Ok(Call::Infer(api)) = call { Some(api) } else { None };
        // Invalid headers fail only inference requests.
        let header_error = api.and_then(|api| invalid_header.or_else(|| content_type_error(api, &content_type)));
        let call = match header_error {
            Some(error) => Err(error),
            None => call,
        };
        let call = browser.check(&settings.auth).and(call);
        let dialect =
            if path.trim_start_matches("/v1").starts_with("/messages") { Dialect::Anthropic } else { Dialect::OpenAi };
        let needs_engine_path = api.is_some_and(|api| api.path() != target);
        Self {
            call,
            api,
            dialect,
            request_id,
            caller,
            credentials,
            labels,
            needs_engine_path,
            content_length,
            content_type,
            trace,
            removed_headers,
            passed,
        }
    }
}

/// The origin of the web page for which a browser makes a request.
#[derive(Default)]
struct BrowserOrigin {
    origin: Option<String>,
    /// The host that the request is sent to.
    host: String,
    /// Whether the browser reports a same-origin request. This holds even behind a proxy that changes the host.
    is_same_origin: bool,
}

impl BrowserOrigin {
    /// Rejects foreign origins while auth is off. Some requests need no CORS preflight, so any web page could otherwise
    /// use the models.
    fn check(&self, auth: &Auth) -> Result<(), Error> {
        let Some(origin) = self.origin.as_ref().filter(|_| !auth.enabled && !self.is_same_origin) else {
            return Ok(());
        };
        let is_own = origin.split_once("://").is_some_and(|(_, host)| host.eq_ignore_ascii_case(&self.host));
        let is_listed =
            auth.allowed_origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin));
        if is_own || is_listed { Ok(()) } else { Err(Error::ForeignOrigin(excerpt(origin))) }
    }
}

fn parse_call(method: &str, target: &str) -> Result<Call, Error> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let unversioned = path.strip_prefix("/v1").unwrap_or(path);
    let (call, allowed) = if let Some(api) = Api::at(path) {
        (Call::Infer(api), "POST")
    } else if matches!(unversioned, "/models" | "/models/") {
        (Call::ListModels, "GET")
    } else if let Some(name) = unversioned.strip_prefix("/models/") {
        (Call::GetModel(excerpt(&percent_decode_str(name).decode_utf8_lossy())), "GET")
    } else if matches!(path, "/health" | "/readyz") {
        (Call::Health, if method == "HEAD" { "HEAD" } else { "GET" })
    } else if path == "/me" {
        (Call::Me, "GET")
    } else if let Some(token) = path.strip_prefix("/claim/") {
        let form_id = query.strip_prefix("form=").map(excerpt);
        if method == "GET" {
            (Call::ShowClaim, "GET")
        } else {
            (Call::Claim { token: excerpt(token), form_id }, "POST")
        }
    } else if path.starts_with("/v1/v1/") {
        return Err(Error::DoubledVersion(excerpt(path)));
    } else {
        return Err(Error::UnknownPath(excerpt(path)));
    };
    if method == allowed { Ok(call) } else { Err(Error::Method(allowed)) }
}

fn content_type_error(api: Api, content_type: &str) -> Option<Error> {
    if api.takes_audio() {
        multer::parse_boundary(content_type).is_err().then_some(Error::NotAForm)
    } else {
        (!is_json(content_type)).then(|| Error::ContentType(excerpt(content_type)))
    }
}

fn is_json(content_type: &str) -> bool {
    let lower = content_type.to_ascii_lowercase();
    let mut parts = lower.split(';').map(str::trim);
    // `curl -d` sends the URL-encoded form type by default, so that type is treated as JSON too.
    let is_json = matches!(parts.next(), Some("" | "application/json" | "application/x-www-form-urlencoded"));
    let mut charsets = parts.filter_map(|part| part.strip_prefix("charset="));
    is_json && charsets.all(|charset| matches!(charset.trim_matches('"'), "utf-8" | "utf8" | "us-ascii"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(method: &str, path: &str, extra: &[(&str, &str)]) -> Head {
        let headers = [(":method", method), (":path", path)].into_iter().chain(extra.iter().copied());
        let mut settings = Settings::default();
        settings.limits.max_request_bytes = llmgw_config::ByteSize(100);
        Head::read(headers.map(|(name, value)| (name.to_owned(), value.into())), &settings)
    }

    #[test]
    fn only_exact_paths_are_forwarded() {
        assert_eq!(head("POST", "/v1/messages?beta=true", &[]).call, Ok(Call::Infer(Api::Messages)));
        for path in
            ["/v1/load_lora_adapter", "/invocations", "/v1/completions/", "/v1/completions/../../sleep", "//v1/rerank"]
        {
            assert_eq!(head("POST", path, &[]).call.unwrap_err().status(), 404, "{path}");
        }
        assert_eq!(head("GET", "/v1/completions", &[]).call, Err(Error::Method("POST")));
    }

    #[test]
    fn a_model_id_may_hold_a_slash_in_either_form() {
        for path in ["/v1/models/org/m", "/v1/models/org%2Fm"] {
            assert_eq!(head("GET", path, &[]).call, Ok(Call::GetModel("org/m".into())));
        }
    }

    #[test]
    fn a_body_that_cannot_be_read_is_refused_before_it_arrives() {
        let status = |header| head("POST", "/v1/completions", &[header]).call.err().map(|error| error.status());
        assert_eq!(status(("content-type", "Application/JSON; charset=UTF-8")), None);
        assert_eq!(status(("content-length", "100")), None);
        assert_eq!(status(("content-length", "101")), Some(413));
        assert_eq!(status(("content-type", "multipart/form-data; boundary=x")), Some(415));
        assert_eq!(status(("content-type", "application/json; charset=utf-16")), Some(415));
        assert_eq!(status(("content-encoding", "gzip")), Some(415));
    }

    #[test]
    fn band_and_tenant_come_from_headers() {
        let caller =
            head("POST", "/v1/completions", &[("x-llmgw-band", "Bronze"), ("x-llmgw-tenant", "équipe a")]).caller;
        assert_eq!((caller.band, &*caller.tenant), (3, "équipe a"));
        assert_eq!(head("POST", "/v1/completions", &[]).caller.band, 1);
        for header in [("x-llmgw-band", "tin"), ("x-llmgw-tenant", &"t".repeat(129))] {
            assert_eq!(head("POST", "/v1/completions", &[header]).call.unwrap_err().status(), 400);
        }
    }

    #[test]
    fn each_agent_names_its_conversation_and_a_subagent_has_its_own() {
        let session = |headers: &[(&str, &str)]| head("POST", "/v1/messages", headers).caller.session;
        for (of_agent, of_subagent) in [
            (("x-claude-code-session-id", "s"), ("x-claude-code-agent-id", "a")),
            (("session-id", "s"), ("thread-id", "a")),
        ] {
            assert!(session(&[of_agent]).is_some() && session(&[of_agent]) != session(&[of_agent, of_subagent]));
            assert_eq!(session(&[of_agent, of_subagent]), session(&[of_subagent, of_agent]));
        }
        let opencode = |id| session(&[("x-session-affinity", id), ("x-session-id", id), ("x-parent-session-id", "p")]);
        assert_ne!(opencode("a"), opencode("b"));
        assert_eq!(session(&[("x-parent-session-id", "p")]), None);
    }

    #[test]
    fn unknown_headers_are_withheld() {
        let extra =
            [("authorization", "k"), ("traceparent", "t"), ("x-vllm-priority", "-9"), ("accept-encoding", "gzip")];
        assert_eq!(
            head("POST", "/v1/completions", &extra).removed_headers,
            ["authorization", "x-vllm-priority", "accept-encoding"]
        );
    }
}
