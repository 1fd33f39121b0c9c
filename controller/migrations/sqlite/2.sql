-- People who use the console. `credentials` is JSON, and holds only hashes. A change to them advances the revision.
CREATE TABLE accounts (
  id          INTEGER PRIMARY KEY,
  email       TEXT NOT NULL UNIQUE,
  role        TEXT NOT NULL,
  standing    TEXT NOT NULL,
  asked_team  INTEGER,
  project_id  INTEGER,
  credentials TEXT NOT NULL,
  created_at  INTEGER NOT NULL
) STRICT;

CREATE INDEX scopes_by_parent ON scopes (parent_id);
