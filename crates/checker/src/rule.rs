//! Each rule's id, severity and usual fix. Users' scripts rely on the ids.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How grave a finding is. Only an error fails a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
    Note,
}

impl fmt::Display for Severity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        })
    }
}

macro_rules! rules {
    ($($name:ident $id:literal $severity:ident $fix:literal)*) => {
        /// A kind of misuse that the checker reports.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Rule { $($name),* }

        impl Rule {
            /// Every rule.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Its name in reports and in `--suppress`.
            pub fn id(self) -> &'static str {
                match self { $(Self::$name => $id),* }
            }

            /// Its usual severity. A finding may have another.
            pub fn severity(self) -> Severity {
                match self { $(Self::$name => Severity::$severity),* }
            }

            /// Its usual advice.
            pub fn fix(self) -> &'static str {
                match self { $(Self::$name => $fix),* }
            }
        }
    };
}

rules! {
    FreedWhilePosted "freed-while-posted" Error
        "Free a buffer only after polling its request's completion, or after destroying the QP."
    ModifiedWhilePosted "modified-while-posted" Error
        "Reuse a buffer only after polling its request's completion, or post with IBV_SEND_INLINE."
    UnmappedWhileRegistered "unmapped-while-registered" Error
        "Deregister memory before unmapping it, and drop it from any registration cache."
    DeregisteredWhilePosted "deregistered-while-posted" Error
        "Poll the request's completion, or destroy the QP, before ibv_dereg_mr."
    CqOverrun "cq-overrun" Error
        "Give the CQ an entry for each request that all its queues can hold."
    PeerNotReady "peer-not-ready" Error
        "Send only after the peer has said that its QP is in RTR; with rdma_cm, after RDMA_CM_EVENT_ESTABLISHED."
    SendQueueFull "send-queue-full" Error
        "Signal at least one request in every max_send_wr, and poll its completion."
    UnackedEvents "unacked-events" Error
        "Acknowledge every event that was read, before destroying its object."
    SurplusAcks "surplus-acks" Error
        "Acknowledge each event once: for a CQ, as many as ibv_get_cq_event gave for it."
    UseAfterDestroy "use-after-destroy" Error
        "Stop every thread that uses an object before destroying it, and destroy it once."
    ReceiverNotReady "receiver-not-ready" Warning
        "Post receives before connecting, and send only as many messages as the peer has receives for."
    MismatchedConnection "mismatched-connection" Warning
        "Exchange these attributes when connecting: sq_psn is the peer's rq_psn, both use the smaller MTU, and max_rd_atomic is at most the peer's max_dest_rd_atomic."
    AbandonedSend "abandoned-send" Warning
        "Signal the last request, and poll its completion before tearing down."
    FailedRequest "failed-request" Warning
        "Remove the cause that the message names."
    FaultNeverFired "fault-never-fired" Warning
        "Lower its count, or check its target: the error path that it was to test did not run."
    FailedCall "failed-call" Note
        "Correct the argument that the message names, unless the program expects this failure."
    OversizedValue "oversized-value" Note
        "Keep the value within its field: 7 is the most retries, and for rnr_retry it means for ever."
    LeakedResource "leaked-resource" Note
        "Destroy QPs, SRQs, CQs, channels, MRs and PDs, in that order, and close the device."
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = text.trim().replace('_', "-");
        let found = Self::ALL.iter().find(|rule| rule.id().eq_ignore_ascii_case(&wanted));
        found.copied().ok_or_else(|| {
            let ids: Vec<_> = Self::ALL.iter().map(|rule| rule.id()).collect();
            format!("{text:?} is not a rule: use {}", ids.join(", "))
        })
    }
}
