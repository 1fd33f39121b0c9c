//! The landing page: the models that are served, and how to call them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::Query,
    response::{IntoResponse, Redirect},
};
use llmgw_controller_core::Health;
use llmgw_proto::v1::ModelRoute;
use llmgw_tenancy::{Limits, Price};
use serde::Deserialize;
use tokio::time::Instant;

use super::ContextExtension;
use crate::{
    console::{
        blocks::{Block, Cell, Table},
        formatting::{count, exact_money, url},
        guard::RequestContext,
        page::{Page, PageResult},
        snippets::{DEFAULT_CONTEXT_TOKENS, for_agents, for_sdks},
    },
    error::ApiError,
    handler::Params,
    hub::Hub,
    state::console::Healths,
};

/// Model health is cached, so that requests for this public page cannot keep the fleet's lock busy.
const HEALTH_CACHE_TTL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
pub(in crate::console) struct ModelQuery {
    model: Option<String>,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension, query: Params<ModelQuery>) -> PageResult {
    let Query(ModelQuery { model }) = query?;
    let routes = routes_for(&context);
    let chosen = routes.iter().find(|route| Some(&route.served_name) == model.as_ref()).or(routes.first());
    let links: &[_] = match context.account {
        Some(_) => &[("Get a key", "/console/keys"), ("Try a model", "/chat")],
        None if context.hub.settings.console.takes_signups() => {
            &[("Log in", "/console/login"), ("Ask for an account", "/console/signup")]
        }
        None => &[("Log in", "/console/login")],
    };
    let base = &context.base;
    let healths = healths(&context.hub);
    let picker_stats = context.hub.insight.picker_stats();
    let context_of = |name: &str| picker_stats.iter().filter_map(|stats| stats.context_tokens.get(name).copied()).min();
    let rows = routes.iter().map(|route| {
        row(route, healths.get(&route.served_name).copied().unwrap_or(Health::Unknown), context_of(&route.served_name))
    });
    let headings = ["Model", "Health", "Also known as", "Context", "Input", "Cached input", "Output"];
    let name = chosen.map_or("MODEL", |route| &route.served_name);
    let guess = format!(
        "The context length of `{name}` is not known yet, so the agents are told {}. Correct that if you know better.",
        count(DEFAULT_CONTEXT_TOKENS)
    );
    let agents = for_agents(base, name, context_of(name).unwrap_or(DEFAULT_CONTEXT_TOKENS));
    let mut page = Page::live(&context, "Language models, one endpoint");
    page.lead = Some(format!(
        "The base URL is `{base}/v1`. Anthropic's clients add the `/v1` themselves. The examples take your key from `LLMGW_KEY`."
    ));
    Ok(page
        .with(Block::Links(links.iter().map(|(text, href)| ((*text).into(), (*href).into())).collect()))
        .with(Table::new("Models, and the price of a million tokens", &headings, rows, "None yet."))
        .with(Block::Snippets { heading: "From a program", snippets: for_sdks(base, name) })
        .with(Block::Snippets { heading: "From a coding agent", snippets: agents })
        .with_all((chosen.is_some() && context_of(name).is_none()).then_some(Block::Note(guess)))
        .send())
}

fn healths(hub: &Hub) -> Healths {
    let mut cache = hub.console.healths.lock();
    cache.take_if(|(at, _)| at.elapsed() >= HEALTH_CACHE_TTL);
    let compute = || {
        let healths = hub.read(|fleet, now| {
            let by_model =
                HashMap::<_, _>::from_iter(fleet.model_views(now).into_iter().map(|model| (model.name, model.health)));
            let mut healths = HashMap::new();
            for route in fleet.routes().map_or(&[][..], |(_, routes)| routes) {
                let names = route.adapters.iter().map(|adapter| &adapter.name).chain([&route.served_name]);
                healths.extend(names.filter_map(|name| Some((name.clone(), *by_model.get(&route.name)?))));
            }
            healths
        });
        (Instant::now(), Arc::new(healths))
    };
    cache.get_or_insert_with(compute).1.clone()
}

pub(in crate::console) async fn not_found(Extension(context): ContextExtension) -> PageResult {
    let is_top = matches!(context.uri.path(), "/console" | "/console/");
    if is_top {
        Ok(Redirect::to(if context.sees_everything() { "/console/overview" } else { "/" }).into_response())
    } else {
        Err(ApiError::UnknownPage.into())
    }
}

/// The models that the user's limits allow, ready ones first. A user who is in no team sees them all.
pub(super) fn routes_for(context: &RequestContext) -> Vec<ModelRoute> {
    let limits = limits_of_user(context);
    let served = context.hub.publisher.routes().into_iter().filter(|route| !route.only_prefills);
    let mut routes = Vec::from_iter(served.flat_map(with_adapters).filter(|route| is_allowed(route, &limits)));
    let healths = healths(&context.hub);
    routes.sort_by_cached_key(|route| {
        let is_ready = healths.get(&route.served_name) == Some(&Health::Ready);
        (!is_ready, route.served_name.clone())
    });
    routes
}

/// The limits of the user's project, team and organisation. A user who is in no team has none.
fn limits_of_user(context: &RequestContext) -> Vec<Limits> {
    let Some(account) = &context.account else { return Vec::new() };
    context.hub.tenants.read(|tree, _| {
        let Some(project) = tree.project_of(account) else { return Vec::new() };
        Vec::from_iter(tree.lineage(project.scope.id).map(|level| level.scope.limits.clone()))
    })
}

/// Every level's list of models must name the route. An external model must also be allowed by some level, and
/// forbidden by none.
fn is_allowed(route: &ModelRoute, limits: &[Limits]) -> bool {
    let allows_external =
        limits.is_empty() || limits.iter().filter_map(|level| level.allow_external).min() == Some(true);
    if route.is_external && !allows_external {
        return false;
    }
    let names_route = |name: &String| *name == route.served_name || aliases_of(route).any(|alias| alias == name);
    limits.iter().filter_map(|level| level.models.as_ref()).all(|list| list.iter().any(names_route))
}

/// Returns a route for each of the model's LoRA adapters and one for the model, since clients see adapters as models.
fn with_adapters(mut route: ModelRoute) -> Vec<ModelRoute> {
    let adapters = std::mem::take(&mut route.adapters).into_iter();
    let adapters = adapters.map(|adapter| ModelRoute {
        served_name: adapter.name,
        aliases: Vec::new(),
        weighted_aliases: Vec::new(),
        ..route.clone()
    });
    adapters.chain([route.clone()]).collect()
}

fn row(route: &ModelRoute, health: Health, context_tokens: Option<u64>) -> Vec<Cell> {
    let price = route.price.map(Price::from).unwrap_or_default();
    let health = match health {
        Health::Idle if route.hold_ms > 0 => "Starts on demand",
        health => health.name(),
    };
    let name = &route.served_name;
    let head = [
        Cell::Link {
            text: if route.is_external { format!("{name} (external)") } else { name.clone() },
            href: url("/", &[("model", name)]),
        },
        Cell::state(health),
        Cell::text(Vec::from_iter(aliases_of(route).cloned()).join(", ")),
        Cell::number(context_tokens.map(count)),
    ];
    head.into_iter().chain([price.input, price.cached_input, price.output].map(exact_money).map(Cell::Number)).collect()
}

fn aliases_of(route: &ModelRoute) -> impl Iterator<Item = &String> {
    route.aliases.iter().chain(route.weighted_aliases.iter().map(|alias| &alias.name))
}
