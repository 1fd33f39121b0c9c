//! Every route of the console, and who may use it.

use std::sync::Arc;

use axum::{
    Router,
    middleware::{from_fn_with_state, map_response},
    routing::{MethodRouter, get, post},
};

use super::{
    guard::{
        Access::{Anyone, Member, Operator, Playground, Report, TeamAdmin},
        add_security_headers, guard,
    },
    once::submit_once,
    pages::{
        accounts, assets, audit, chat, ctl_login, drain, export, fleet, gateways, keys, landing, login, models, node,
        overview, requests, sign_on, traffic, usage,
    },
};
use crate::{api, hub::Hub};

pub(super) fn router(hub: &Arc<Hub>) -> Router {
    let table = [
        ("/", Anyone, get(landing::show)),
        ("/console/assets/{name}", Anyone, get(assets::serve)),
        ("/console/login", Anyone, get(login::login_form).post(login::log_in)),
        ("/console/signup", Anyone, get(login::signup_form).post(login::sign_up)),
        ("/console/sso", Anyone, get(sign_on::begin)),
        ("/console/sso/callback", Anyone, get(sign_on::finish)),
        ("/console/sso/link", Anyone, get(sign_on::link_form).post(sign_on::link)),
        ("/console/team", Member, post(sign_on::choose_team)),
        ("/console/ctl", Member, get(ctl_login::show).post(ctl_login::approve)),
        ("/console/logout", Member, post(login::log_out)),
        ("/console/password", Member, get(login::password_form).post(login::change_password)),
        ("/console/keys", Member, get(keys::show).post(keys::create)),
        ("/console/keys/revoke", Member, post(keys::revoke)),
        ("/chat", Member, get(chat::show)),
        // Only Envoy calls this route. It does not expose `/exchange` to clients.
        ("/exchange/v1/chat/completions", Playground, post(chat::exchange)),
        ("/console/requests", Report, get(requests::show)),
        ("/console/usage", Report, get(usage::show)),
        ("/console/usage.csv", Report, get(export::download)),
        ("/console/accounts", TeamAdmin, get(accounts::list)),
        ("/console/account", TeamAdmin, get(accounts::show).post(accounts::amend)),
        ("/console/overview", Operator, get(overview::show)),
        ("/console/gateways", Operator, get(gateways::show)),
        ("/console/drain", Operator, get(drain::show)),
        ("/console/fleet", Operator, get(fleet::show)),
        ("/console/node", Operator, get(node::show).post(node::change)),
        ("/console/models", Operator, get(models::list)),
        ("/console/model", Operator, get(models::show).post(models::retry)),
        ("/console/replica", Operator, get(models::replica)),
        ("/console/traffic", Operator, get(traffic::show)),
        ("/console/audit", Operator, get(audit::show)),
    ];
    let guarded = |access| from_fn_with_state((hub.clone(), access), guard);
    let unknown = Router::new().fallback(landing::not_found).layer(guarded(Anyone));
    let add = |router: Router, (path, access, handlers): (_, _, MethodRouter)| {
        router.route(path, handlers.layer(guarded(access)))
    };
    let pages = table.into_iter().fold(unknown, add).layer(from_fn_with_state(hub.clone(), submit_once));
    pages.nest("/console", api::for_people(hub.clone())).layer(map_response(add_security_headers))
}
