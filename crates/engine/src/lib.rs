//! The store reader: workers, regrouping and commit-or-undo.
