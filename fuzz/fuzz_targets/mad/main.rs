//! Management datagrams. The first byte says who gets them.

#![no_main]

mod port;
mod subnet;

libfuzzer_sys::fuzz_target!(|data: &[u8]| match data {
    [choice, rest @ ..] if choice & 1 == 0 => port::check(rest),
    [_, rest @ ..] => subnet::check(rest),
    [] => {}
});
