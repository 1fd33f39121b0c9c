//! A browser without scripts: it keeps the console's cookie, and fills in its forms.

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{Client, HttpResponse};

/// A console session, with its cookie and CSRF token.
#[derive(Clone)]
pub struct ConsoleClient {
    pub client: Client,
    pub cookie: String,
    pub csrf: String,
}

impl ConsoleClient {
    /// A client that has loaded the login form.
    pub async fn new(client: &Client) -> Self {
        let mut session = Self { client: client.clone(), cookie: String::new(), csrf: String::new() };
        session.keep(&session.get("/console/login").await).await;
        session
    }

    /// A client that has this cookie already.
    pub async fn with_cookie(client: &Client, cookie: &str) -> Self {
        let mut session = Self { client: client.clone(), cookie: cookie.into(), csrf: String::new() };
        session.csrf = between(&session.get("/console/login").await.text(), r#"name="csrf" value=""#, "\"").into();
        session
    }

    pub async fn logged_in(client: &Client, email: &str, password: &str) -> Self {
        let mut session = Self::new(client).await;
        let response = session.log_in(email, password).await;
        assert_eq!(response.status, 303, "{}", response.text());
        session
    }

    pub async fn log_in(&mut self, email: &str, password: &str) -> HttpResponse {
        let response = self.post("/console/login", &[("email", email), ("password", password.trim())]).await;
        self.keep(&response).await;
        response
    }

    /// Takes the cookie that `response` sets, if it sets one, and the CSRF token that goes with it.
    pub async fn keep(&mut self, response: &HttpResponse) {
        if let Some((cookie, _)) = response.header("set-cookie").split_once(';') {
            *self = Self::with_cookie(&self.client, cookie).await;
        }
    }

    pub async fn get(&self, path: &str) -> HttpResponse {
        self.client.open(Method::GET, path, &[("cookie", &self.cookie)], "").await.unwrap().finish().await.unwrap()
    }

    pub async fn page(&self, path: &str) -> String {
        let response = self.get(path).await;
        assert_eq!(response.status, 200, "{path}: {}", response.text());
        response.text()
    }

    pub async fn post(&self, path: &str, fields: &[(&str, &str)]) -> HttpResponse {
        self.post_with(path, fields, &[]).await
    }

    pub async fn post_with(&self, path: &str, fields: &[(&str, &str)], headers: &[(&str, &str)]) -> HttpResponse {
        let field = |(name, value): &(&str, &str)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
        let form = Vec::from_iter([("csrf", &*self.csrf)].iter().chain(fields).map(field)).join("&");
        let own = [("cookie", &*self.cookie), ("content-type", "application/x-www-form-urlencoded")];
        self.client.post(path, &[&own, headers].concat(), form).await.unwrap()
    }

    /// Creates a key, and returns its secret.
    pub async fn new_key(&self, name: &str) -> String {
        let response = self.post("/console/keys", &[("name", name), ("days", "0")]).await;
        between(&response.text(), r#"<pre id="secret">"#, "<").into()
    }

    /// Sends a chat request as the playground's script does.
    pub async fn chat(&self, body: &serde_json::Value) -> HttpResponse {
        let headers = [("cookie", &*self.cookie), ("x-llmgw-csrf", &self.csrf)];
        let mut response = None;
        crate::until("the gateway knows the playground's key", async || {
            let sent = self.client.post("/v1/chat/completions", &headers, body.to_string()).await.unwrap();
            response.insert(sent).json()["error"]["code"] != "invalid_api_key"
        })
        .await;
        response.unwrap()
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let found = text.split_once(start).and_then(|(_, rest)| rest.split_once(end));
    found.unwrap_or_else(|| panic!("there is no `{start}` in {text}")).0
}
