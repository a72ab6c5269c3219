//! Row-wise evaluation and the reject path, for both modes.
