//! The C structs and constants of libibverbs.
