//! The body of `GET /me`.

use llmgw_config::Settings;
use llmgw_tenancy::{Level, Millis, Period, Scope, SpendHistory, instant};
use serde_json::{Value, json};

use super::{Identity, Ledger, ModelCatalog};

impl Identity {
    pub fn spend(&self, ledger: &Ledger) -> [SpendHistory; 4] {
        self.chain.each_ref().map(|scope| ledger.spend(scope.id))
    }

    pub fn describe(
        &self,
        catalog: &ModelCatalog,
        spend: [SpendHistory; 4],
        settings: &Settings,
        now: Millis,
    ) -> Vec<u8> {
        let key = self.scope(Level::Key);
        let model = |name| {
            let price = catalog.price(name);
            json!({"id": name, "price": {"input": price.input, "cachedInput": price.cached_input, "output": price.output}})
        };
        let levels =
            self.chain.iter().zip(spend).map(|(scope, spend)| (scope.path.level().name(), level(scope, spend, now)));
        let description = json!({
            "key": key.path,
            "expiresAt": key.expires_at.and_then(instant),
            "band": settings.admission.bands[self.band(settings)].name,
            "routingProfile": self.routing_profile(),
            "budgetFallback": self.nearest(|limits| limits.budget_fallback.as_deref()),
            "allowExternal": self.allows_external(),
            "tags": Vec::from_iter(self.tags()),
            "exportTo": self.export_to(),
            "models": Value::from_iter(catalog.names(self).map(model)),
            "levels": Value::from_iter(levels),
        });
        format!("{description:#}\n").into_bytes()
    }
}

fn level(scope: &Scope, spend: SpendHistory, now: Millis) -> Value {
    let limits = &scope.limits;
    let [day, month] = Period::BOTH.map(|period| {
        // An org's spend is largely that of other teams.
        let spent = (scope.path.level() > Level::Org).then(|| spend.during(period, now));
        json!({"budget": scope.budget(period, now), "spent": spent, "resetsAt": instant(period.end(now))})
    });
    json!({
        "path": scope.path, "rpm": limits.rpm, "tpm": limits.tpm, "concurrency": limits.concurrency,
        "day": day, "month": month, "observe": limits.observe,
    })
}
