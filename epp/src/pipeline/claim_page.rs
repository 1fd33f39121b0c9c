//! The HTML page of a claim link, the one-time link that reveals a new API key. The page embeds the console's style
//! sheet, because the console may be turned off.

use askama::Template;
use llmgw_epp_core::Error;

use super::{Context, EarlyExit};

const STYLE: &str = include_str!("../../../controller/assets/console.css");
const ICON: &str = include_str!("../../../controller/assets/icon.svg");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; \
                      base-uri 'none'; frame-ancestors 'none'";

#[derive(Template)]
#[template(path = "claim.html")]
enum ClaimPage {
    /// `form_id` is a secret that lets the second submission of a double click get the key that the first claimed.
    Offer {
        form_id: String,
    },
    Key(String),
    Refusal(Error),
}

pub(super) fn offer(cx: &mut Context) -> Result<(), EarlyExit> {
    let mut random = [0; 16];
    getrandom::fill(&mut random).map_err(|_| Error::ClaimsUnavailable)?;
    cx.log.succeed(200);
    send(cx, 200, &ClaimPage::Offer { form_id: format!("{:032x}", u128::from_le_bytes(random)) });
    Ok(())
}

pub(super) fn reveal(cx: &mut Context, claimed: Result<String, Error>) {
    match claimed {
        Ok(key) => {
            cx.log.succeed(200);
            send(cx, 200, &ClaimPage::Key(key));
        }
        Err(error) => {
            cx.log.fail(&error);
            send(cx, error.status(), &ClaimPage::Refusal(error));
        }
    }
}

fn send(cx: &mut Context, status: u16, page: &ClaimPage) {
    cx.writer.add_headers([("content-security-policy", POLICY.into()), ("referrer-policy", "no-referrer".into())]);
    cx.writer.respond(&mut cx.ext, status, "text/html; charset=utf-8", page.to_string().into_bytes());
}
