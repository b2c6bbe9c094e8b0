CREATE TABLE messages (
    -- AUTOINCREMENT: a position is part of a command's idempotency key, so none is ever reused.
    position    INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL,
    -- Microseconds since 1970.
    time        INTEGER NOT NULL
                DEFAULT (CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)),
    id          TEXT,
    -- JSON objects of strings.
    attributes  TEXT,
    headers     TEXT,
    body        ANY NOT NULL
) STRICT;

CREATE INDEX messages_by_position ON messages (destination, position);
CREATE INDEX messages_by_time ON messages (destination, time);

CREATE TABLE state (
    destination TEXT NOT NULL,
    key         TEXT NOT NULL,
    value       BLOB NOT NULL,
    PRIMARY KEY (destination, key)
) STRICT;
