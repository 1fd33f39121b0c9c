//! The page that approves an `llmgw ctl login`. The user must type the code, so that clicking an attacker's link cannot
//! log in the attacker's terminal.

use axum::Extension;
use llmgw_controller_core::throttle::Attempt;
use serde::Deserialize;

use super::{ContextExtension, Posted};
use crate::{
    console::{
        blocks::{Block, Field, Form},
        guard::RequestContext,
        page::{Page, PageResult, done},
    },
    error::ApiError,
};

const PATH: &str = "/console/ctl";

#[derive(Deserialize)]
pub(in crate::console) struct Approval {
    code: String,
}

pub(in crate::console) async fn show(Extension(context): ContextExtension) -> PageResult {
    Ok(page(&context).send())
}

pub(in crate::console) async fn approve(Extension(context): ContextExtension, form: Posted<Approval>) -> PageResult {
    let symbols = Vec::from_iter(form?.code.to_uppercase().chars().filter(char::is_ascii_alphanumeric));
    if symbols.len() != 12 {
        return Ok(page(&context).refused(&ApiError::Invalid("a code has three groups of four letters and digits")));
    }
    context.throttle(Attempt::Change(context.me()?.id))?;
    let code = Vec::from_iter(symbols.chunks(4).map(String::from_iter)).join("-");
    context.hub.console.ctl_logins.put(code, context.token.clone());
    Ok(done(PATH, &[], "ctl"))
}

fn page(context: &RequestContext) -> Page<'_> {
    let warning = "Type only a code that `llmgw ctl login` has shown in your own terminal. Whoever has that terminal can then act as you.";
    let code = Field { is_required: true, ..Field::text("code", "Code", "") };
    Page::narrow(context, "Log in from a terminal").with(Block::Note(warning.into())).with(Form::post(
        PATH,
        vec![code],
        "Log it in",
    ))
}
