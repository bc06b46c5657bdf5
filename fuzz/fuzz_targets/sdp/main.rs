//! The messages of both protocols for sockets. The first byte says which.

#![no_main]

mod bridge;
mod rsockets;

libfuzzer_sys::fuzz_target!(|data: &[u8]| match data {
    [0..16, rest @ ..] => rsockets::check(rest),
    [_, rest @ ..] => bridge::check(rest),
    [] => {}
});
