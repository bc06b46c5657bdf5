//! `failed-call` and `oversized-value`.

use rustix::io::Errno;

use super::Host;
use crate::{Finding, Rule, Verb, verb};

/// Programs walk tables to their ends, and read channels until they are empty.
const ROUTINE: [Errno; 3] = [Errno::AGAIN, Errno::INTR, Errno::NODATA];
const POSTS: [Verb; 3] = [verb!(ibv_post_send), verb!(ibv_post_recv), verb!(ibv_post_srq_recv)];

/// Reports a verb's failure, unless correct programs meet it all the time.
pub fn failed(verb: Verb, errno: i32, errno_name: &str, cause: &str, host: &impl Host) {
    if ROUTINE.iter().any(|routine| routine.raw_os_error() == errno) {
        return;
    }
    let message = format!("{verb} failed with {errno_name}: {cause}");
    let finding = Finding::new(Rule::FailedCall, message).at("called", host.site());
    host.report(Finding { fix: advice(verb, errno).map(Into::into), ..finding });
}

/// The fix for a failure that no argument is to blame for.
fn advice(verb: Verb, errno: i32) -> Option<&'static str> {
    Some(match Errno::from_io_error(&std::io::Error::from_raw_os_error(errno))? {
        Errno::BUSY => "First destroy or detach what still uses the object.",
        Errno::NOMEM if POSTS.contains(&verb) => {
            "Poll completions before posting more, or ask for a deeper queue."
        }
        Errno::NOMEM | Errno::MFILE => {
            "Destroy objects that are no longer needed, or raise the limit that the message names."
        }
        Errno::OPNOTSUPP => "None is needed if the program only asks whether the device has this.",
        Errno::IO => "Find out why the device has failed, and then open it again.",
        Errno::ADDRINUSE => "Use another port, or end the program that has this one.",
        _ => return None,
    })
}

/// Reports a value that counts as another.
pub fn field_set(name: &str, given: u32, taken: u32, host: &impl Host) {
    if given != taken {
        let message =
            format!("{name} is {given}, which does not fit its field and counts as {taken}");
        let finding = Finding::new(Rule::OversizedValue, message).with_variant(name);
        host.report(finding.at("called", host.site()));
    }
}
