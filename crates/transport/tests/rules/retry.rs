//! Timers and retry counts.

use std::time::Duration;

use softib_transport::{QpAttributes, Retries, Retry, ack_timeout, rnr_delay};

/// The specification's RNR timer in microseconds, as Linux's `enum ib_rnr_timeout` lists it.
const RNR_TIMER: [u64; 32] = [
    655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1_280, 1_920, 2_560, 3_840,
    5_120, 7_680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880, 163_840,
    245_760, 327_680, 491_520,
];

/// How many attempts are made, and how long after the first the request fails.
fn until_failure(mut attempt: impl FnMut() -> Retry) -> (u32, Duration) {
    let mut waited = Duration::ZERO;
    for attempts in 1..100 {
        match attempt() {
            Retry::After(delay) => waited += delay,
            Retry::FailAfter(delay) => return (attempts, waited + delay),
            other => panic!("{other:?} with a finite count"),
        }
    }
    panic!("it never gives up");
}

fn counts(timeout: u8, retry_count: u8, rnr_retry: u8) -> QpAttributes {
    QpAttributes { timeout, retry_count, rnr_retry, ..QpAttributes::default() }
}

#[test]
fn the_rnr_timer_follows_the_table() {
    assert!((0..32).map(rnr_delay).eq(RNR_TIMER.map(Duration::from_micros)));
}

#[test]
fn the_timeout_is_4096_ns_times_a_power_of_two() {
    assert_eq!(ack_timeout(0), None);
    assert_eq!(ack_timeout(14), Some(Duration::from_nanos(67_108_864)));
    for code in 1..32 {
        assert_eq!(ack_timeout(code), Some(Duration::from_nanos(4096) * 2u32.pow(code.into())));
    }
}

#[test]
fn silence_takes_one_timeout_more_than_the_retry_count() {
    for (timeout, count) in (1..32).flat_map(|timeout| (0..8).map(move |count| (timeout, count))) {
        let (mut retries, attempts) = (Retries::default(), u32::from(count) + 1);
        let outcome = until_failure(|| retries.after_silence(&counts(timeout, count, 7)));
        assert_eq!(outcome, (attempts, ack_timeout(timeout).unwrap() * attempts));
    }
}

#[test]
fn the_last_rnr_nak_fails_the_request_at_once() {
    for (timer, count) in (0..32).flat_map(|timer| (0..7).map(move |count| (timer, count))) {
        let mut retries = Retries::default();
        let outcome = until_failure(|| retries.after_not_ready(&counts(14, 0, count), timer));
        assert_eq!(outcome, (u32::from(count) + 1, rnr_delay(timer) * count.into()));
    }
}

#[test]
fn timeout_0_and_rnr_retry_7_never_give_up() {
    let (mut retries, attributes) = (Retries::default(), counts(0, 0, 7));
    for _ in 0..300 {
        assert_eq!(retries.after_silence(&attributes), Retry::Never);
        assert_eq!(retries.after_not_ready(&attributes, 1), Retry::WhenReady);
    }
}

#[test]
fn an_rnr_nak_restores_the_retry_count_but_silence_does_not_restore_the_rnr_count() {
    let (mut retries, attributes) = (Retries::default(), counts(14, 1, 3));
    let (attempts, _) = until_failure(|| {
        assert!(matches!(retries.after_silence(&attributes), Retry::After(_)));
        retries.after_not_ready(&attributes, 1)
    });
    assert_eq!(attempts, 4);
}
