//! A run's findings as a whole.

use std::time::Duration;

use softib_checker::{Finding, Rule, Site, Tally};

use crate::{assert_none, only};

fn finding(rule: Rule, site: u32) -> Finding {
    Finding::new(rule, "message").at("posted", Site(site))
}

#[test]
fn fault_never_fired() {
    let expecting = || Tally::new(Vec::new(), ["fail=ibv_reg_mr".to_owned()]);
    let mut tally = expecting();
    tally.fired("fail=ibv_reg_mr");
    assert_none(tally.conclude());
    assert_eq!(tally.summary(), None);

    let message = "the fault fail=ibv_reg_mr never fired";
    only(expecting().conclude(), Rule::FaultNeverFired, message);
}

#[test]
fn a_finding_is_shown_once_for_each_place_and_a_suppressed_one_never() {
    let mut tally = Tally::new(vec![Rule::CqOverrun], []);
    let shown = [1, 1, 2].map(|site| tally.add(finding(Rule::FreedWhilePosted, site)).is_some());
    assert_eq!(shown, [true, false, true]);
    assert!(tally.add(finding(Rule::CqOverrun, 1)).is_none());
    assert!(tally.add(finding(Rule::FailedCall, 1)).is_some());
    assert_eq!(tally.errors(), 2);
    assert_eq!(tally.summary().unwrap(), "2 errors, 1 note, 1 suppressed");
}

#[test]
fn sums_come_at_the_end_with_the_gravest_first() {
    let mut tally = Tally::default();
    let lost = Duration::from_millis(1);
    let wait = Finding { count: 2, lost, ..finding(Rule::ReceiverNotReady, 1) };
    for finding in [finding(Rule::LeakedResource, 1), wait.clone(), wait] {
        assert!(tally.add(finding).is_none());
    }
    let sums: Vec<_> = tally.conclude().iter().map(|sum| (sum.rule, sum.count, sum.lost)).collect();
    let waits = (Rule::ReceiverNotReady, 4, 2 * lost);
    assert_eq!(sums, [waits, (Rule::LeakedResource, 1, Duration::ZERO)]);
}
