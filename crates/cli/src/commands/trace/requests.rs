//! Finds the completion that ends each posted request.

use std::collections::{HashMap, VecDeque};

use softib_control::TraceEvent;

/// Two positions among the events.
#[derive(Debug, PartialEq)]
pub struct Request {
    pub post: usize,
    pub completion: usize,
    /// Otherwise it was unsignalled, and the completion is that of a later send.
    pub is_own: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Queue {
    Send(Option<u32>),
    Receive(Option<u32>),
    /// Any SRQ of the process: a completion does not say which.
    Shared,
}

#[derive(Default)]
struct Outstanding {
    by_wr_id: HashMap<Option<u64>, VecDeque<usize>>,
    /// Only of a send queue.
    in_order: VecDeque<usize>,
}

impl Outstanding {
    fn take(&mut self, wr_id: Option<u64>) -> Option<usize> {
        self.by_wr_id.get_mut(&wr_id)?.pop_front()
    }
}

/// A completion belongs to the oldest request of its queue that has its `wr_id`.
pub fn pair(events: &[TraceEvent]) -> Vec<Request> {
    let mut queues: HashMap<(i32, Queue), Outstanding> = HashMap::new();
    let mut requests = Vec::new();
    for (index, event) in events.iter().enumerate() {
        let TraceEvent { pid, qpn, wr_id, .. } = *event;
        let sends = (pid, Queue::Send(qpn));
        let receives = (pid, Queue::Receive(qpn));
        let mut post = |key: (i32, Queue)| {
            let queue = queues.entry(key).or_default();
            queue.by_wr_id.entry(wr_id).or_default().push_back(index);
            queue.in_order.extend((key == sends).then_some(index));
        };
        let ended = |post, is_own| Request { post, completion: index, is_own };
        match event.name.as_str() {
            // A call that failed has no `wr_id`.
            "ibv_post_send" if wr_id.is_some() => post(sends),
            "ibv_post_recv" if wr_id.is_some() => post(receives),
            "ibv_post_srq_recv" if wr_id.is_some() => post((pid, Queue::Shared)),
            "completion" if event.detail.starts_with("RECV ") => {
                let mut take = |key| queues.get_mut(&key)?.take(wr_id);
                let post = take(receives).or_else(|| take((pid, Queue::Shared)));
                requests.extend(post.map(|post| ended(post, true)));
            }
            "completion" => {
                let Some(queue) = queues.get_mut(&sends) else { continue };
                let Some(own) = queue.take(wr_id) else { continue };
                while let Some(earlier) = queue.in_order.pop_front().filter(|post| *post != own) {
                    queue.take(events[earlier].wr_id);
                    requests.push(ended(earlier, false));
                }
                requests.push(ended(own, true));
            }
            // The QP is new or has been reset, so what its number had posted is gone.
            name if event.category == "adapter" && name.starts_with("RESET") => {
                queues.remove(&sends);
                queues.remove(&receives);
            }
            _ => {}
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_completion_ends_its_request_and_the_unsignalled_sends_before_it() {
        let events = [
            ("completion", Some(1), 9, "SEND SUCCESS"),
            ("ibv_post_recv", Some(1), 2, ""),
            ("ibv_post_srq_recv", None, 2, "SRQ 0x1"),
            ("ibv_post_send", Some(1), 1, "SEND"),
            ("ibv_post_send", Some(1), 2, "SEND"),
            ("ibv_post_send", Some(1), 1, "SEND"),
            ("completion", Some(1), 2, "SEND SUCCESS"),
            ("completion", Some(5), 2, "RECV SUCCESS"),
            ("completion", Some(1), 2, "RECV SUCCESS"),
            ("completion", Some(1), 1, "SEND SUCCESS"),
        ]
        .map(|(name, qpn, wr_id, detail)| TraceEvent {
            name: name.into(),
            qpn,
            wr_id: Some(wr_id),
            detail: detail.into(),
            ..TraceEvent::default()
        });
        let expected = [(3, 6, false), (4, 6, true), (2, 7, true), (1, 8, true), (5, 9, true)];
        let request = |(post, completion, is_own)| Request { post, completion, is_own };
        assert_eq!(pair(&events), expected.map(request));
    }
}
