-- Format 3 keeps format 2's tables of facts. It has new events, new views, and this table.

-- The salts of a conversation's earlier keys, with which the chain's digests are still checked.
-- They are sealed with its present key.
CREATE TABLE salts (token INTEGER PRIMARY KEY, sealed BLOB NOT NULL);
