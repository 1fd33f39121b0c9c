-- People who use the console. `credentials` is JSON, and holds only hashes. A change to them advances the revision.
CREATE TABLE accounts (
  id          BIGINT PRIMARY KEY,
  email       TEXT NOT NULL UNIQUE,
  role        TEXT NOT NULL,
  standing    TEXT NOT NULL,
  asked_team  BIGINT,
  project_id  BIGINT,
  credentials TEXT NOT NULL,
  created_at  BIGINT NOT NULL
);

CREATE INDEX scopes_by_parent ON scopes (parent_id);
