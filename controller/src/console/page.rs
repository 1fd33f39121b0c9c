//! The layout that every page shares: navigation, notices and errors.

use askama::Template;
use axum::response::{Html, IntoResponse, Redirect, Response};
use http::{HeaderValue, StatusCode, header};
use llmgw_controller_core::tenancy::Role;
use tracing::warn;

use super::{
    blocks::{Block, Cell, Form},
    formatting::{sentence, url},
    guard::{ErrorPage, RequestContext},
    pages::assets,
};
use crate::{error::ApiError, state::tenants::RegistryError, store::StoreError};

pub(super) type PageResult = Result<Response, ErrorPage>;

/// The navigation bar: each entry's label, the lowest role that sees it, and its pages. It links to the first page.
const NAVIGATION: [(&str, Role, &[&str]); 11] = [
    ("Overview", Role::Viewer, &["/console/overview", "/console/gateways"]),
    ("Start", Role::Member, &["/"]),
    ("Chat", Role::Member, &["/chat"]),
    ("Keys", Role::Member, &["/console/keys"]),
    ("Fleet", Role::Viewer, &["/console/fleet", "/console/node", "/console/drain"]),
    ("Models", Role::Viewer, &["/console/models", "/console/model", "/console/replica"]),
    ("Traffic", Role::Viewer, &["/console/traffic"]),
    ("Requests", Role::Member, &["/console/requests"]),
    ("Usage", Role::Member, &["/console/usage"]),
    ("Accounts", Role::TeamAdmin, &["/console/accounts", "/console/account"]),
    ("Audit", Role::Viewer, &["/console/audit"]),
];

/// The notices that the `done` query parameter selects. It is only a key, so a link cannot put its own text on a page.
const NOTICES: [(&str, &str); 12] = [
    ("signup", "Your account is waiting for approval. Ask your team's admin or an operator, and then log in."),
    ("logout", "You have logged out."),
    ("password", "Your password is changed, and your other sessions have ended."),
    ("ctl", "If that was its code, your terminal is now logged in."),
    ("team", "You have moved to the team."),
    ("revoke", "The key is revoked."),
    ("account", "The account is changed."),
    ("delete", "The account is deleted."),
    ("cordon", "The node gets no more replicas."),
    ("drain", "The node's replicas are being moved."),
    ("uncordon", "The node is open again."),
    ("retry", "The model will be tried again."),
];

#[derive(Template)]
#[template(path = "page.html")]
pub(super) struct Page<'a> {
    context: &'a RequestContext,
    csrf: String,
    /// A value for the page's forms that is unique to this rendering, by which duplicate submissions are detected.
    once: String,
    title: String,
    pub(super) lead: Option<String>,
    error: Option<String>,
    /// Whether the browser refreshes the page every few seconds.
    is_live: bool,
    is_narrow: bool,
    blocks: Vec<Block>,
}

/// Redirects to `path`, which then shows the notice that has the key `what` in [`NOTICES`].
pub(super) fn done(path: &str, parameters: &[(&str, &str)], what: &str) -> Response {
    Redirect::to(&url(path, &[parameters, &[("done", what)]].concat())).into_response()
}

impl<'a> Page<'a> {
    pub(super) fn new(context: &'a RequestContext, title: impl Into<String>) -> Self {
        let csrf = context.csrf();
        let title = title.into();
        let once = format!("{}-{}", context.hub.epoch, context.hub.new_id());
        Self {
            context,
            csrf,
            once,
            title,
            lead: None,
            error: None,
            is_live: false,
            is_narrow: false,
            blocks: Vec::new(),
        }
    }

    pub(super) fn live(context: &'a RequestContext, title: impl Into<String>) -> Self {
        Self { is_live: true, ..Self::new(context, title) }
    }

    pub(super) fn narrow(context: &'a RequestContext, title: impl Into<String>) -> Self {
        Self { is_narrow: true, ..Self::new(context, title) }
    }

    pub(super) fn with(self, block: impl Into<Block>) -> Self {
        self.with_all([block])
    }

    pub(super) fn with_all(mut self, blocks: impl IntoIterator<Item = impl Into<Block>>) -> Self {
        let changes = |block: &Block| matches!(block, Block::Buttons(_) | Block::Form(Form { is_posted: true, .. }));
        let is_read_only = self.context.is_read_only;
        self.blocks.extend(blocks.into_iter().map(Into::into).filter(|block| !(is_read_only && changes(block))));
        self
    }

    pub(super) fn send(self) -> Response {
        let has_form = self.blocks.iter().any(|block| matches!(block, Block::Form(_)));
        let cookie = (self.context.is_new && has_form).then(|| self.context.cookie(&self.context.token));
        (cookie, self.render().map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)).into_response()
    }

    /// Renders the page with `error` above its content, and with the error's HTTP status.
    pub(super) fn refused(mut self, error: &ApiError) -> Response {
        self.error = Some(sentence(&match error {
            // Database errors may reveal internal details, so they are logged and the user gets a generic message.
            ApiError::TenantRegistry(RegistryError::Store(cause @ (StoreError::Sql(_) | StoreError::Io(_)))) => {
                warn!(error = %cause, "the console cannot use the store");
                RegistryError::Unavailable.to_string()
            }
            other => other.to_string(),
        }));
        let mut response = (error.kind().0, self.send()).into_response();
        if let ApiError::Throttled(seconds) = error {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(*seconds));
        }
        response
    }

    /// Returns the label and URL of each navigation entry that the user may see, and whether it is the current entry.
    fn navigation(&self) -> Vec<(&'static str, &'static str, bool)> {
        let role = self.context.account.as_ref().map(|account| account.role);
        let seen = NAVIGATION.iter().filter(|(_, least, _)| role >= Some(*least));
        seen.map(|(label, _, paths)| (*label, paths[0], paths.contains(&self.context.uri.path()))).collect()
    }

    /// Returns the scripts that the page's blocks need, in order.
    fn scripts(&self) -> Vec<&'static str> {
        let needs = |block: &Block| match block {
            Block::Charts(_) => &["uplot.js", "charts.js"][..],
            Block::Chat(_) => &["marked.js", "purify.js", "chat.js"],
            _ => &[],
        };
        self.blocks.iter().flat_map(needs).copied().collect()
    }

    fn notice(&self) -> Option<&'static str> {
        let done = self.context.uri.query()?.split('&').find_map(|pair| pair.strip_prefix("done="))?;
        NOTICES.iter().find(|(word, _)| *word == done).map(|(_, notice)| *notice)
    }
}
