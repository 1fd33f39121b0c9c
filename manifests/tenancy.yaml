# llmgw ctl apply -f tenancy.yaml
orgs:
  acme:
    limits: {monthlyBudget: 5000}
    teams:
      search:
        limits: {rpm: 6000, tpm: 2000000, monthlyBudget: 1200.50}
        projects:
          web:
            keys:
              # It gets its secret from `llmgw ctl keys rotate`.
              frontend:
                limits: {band: platinum, concurrency: 200}
      research:
        limits:
          band: bronze
          dailyBudget: 40
          models: [llama-70b, smol]
          budgetFallback: smol
        projects:
          evals:
