//! The performance management agent of each adapter and switch.

use softib_wire::mad::{BASE_VERSION, ClassPortInfo, Header, Mad, method, status};
use softib_wire::pma::{self, ExtendedCounters, PortCounters, capability};

use crate::{Counters, End, Lane, Network};

const SENT: usize = 0;
const RECEIVED: usize = 1;

impl Counters {
    fn add(&mut self, direction: usize, (bytes, packets): (u64, u64)) {
        self.bytes[direction] = self.bytes[direction].saturating_add(bytes);
        self.packets[direction] = self.packets[direction].saturating_add(packets);
    }
}

impl Network {
    fn count_link(&mut self, out: End, flow: (u64, u64)) {
        self[out].counters.add(SENT, flow);
        self[out].peer.inspect(|peer| self[*peer].counters.add(RECEIVED, flow));
    }

    /// Counts bytes and packets that an adapter's port has sent: on its own link, and with a
    /// `destination` on those between switches. The last link is the receiver's to count.
    pub fn count_sent(&mut self, from: End, destination: Option<u16>, flow: (u64, u64)) {
        let mut links = Vec::new();
        destination.map(|lid| self.walk(from, lid, Lane::Data, |out| links.push(out)));
        links.retain(|out| {
            *out != from && self[*out].peer.is_some_and(|peer| self.node(peer).is_switch())
        });
        for out in links {
            self.count_link(out, flow);
        }
        self.count_own_link(from, SENT, flow);
    }

    pub fn count_received(&mut self, at: End, flow: (u64, u64)) {
        self.count_own_link(at, RECEIVED, flow);
    }

    fn count_own_link(&mut self, end: End, direction: usize, flow: (u64, u64)) {
        self[end].counters.add(direction, flow);
        if let Some(peer) = self[end].peer.filter(|peer| self.node(*peer).is_switch()) {
            self[peer].counters.add(1 - direction, flow);
        }
    }

    /// Turns a Get or a Set into its response.
    pub fn answer_performance(&mut self, at: End, mad: &mut Mad) {
        let Some(header) = Header::parse(mad) else { return };
        let answer = self.performance(at, &header, &mad[pma::DATA..]);
        mad[pma::DATA..].fill(0);
        if let Ok(data) = &answer {
            mad[pma::DATA..][..data.len()].copy_from_slice(data);
        }
        mad[..Header::LENGTH].copy_from_slice(&header.answered(answer.err().unwrap_or(0)).emit());
    }

    fn performance(&mut self, at: End, header: &Header, data: &[u8]) -> Result<Vec<u8>, u16> {
        let PortCounters { port, select, .. } = PortCounters::parse(data).unwrap_or_default();
        let (traffic_bits, clears_downs) = match (header.class_version, header.attribute) {
            (pma::CLASS_VERSION, ClassPortInfo::ATTRIBUTE) => {
                let capabilities = capability::ALL_PORTS | capability::EXTENDED;
                let info = ClassPortInfo {
                    base_version: BASE_VERSION,
                    class_version: pma::CLASS_VERSION,
                    capabilities,
                    response_time: 16,
                };
                return Ok(info.emit().to_vec());
            }
            (pma::CLASS_VERSION, PortCounters::ATTRIBUTE) => (
                select >> PortCounters::FIRST_TRAFFIC_BIT,
                select & PortCounters::SELECT_LINK_DOWNED != 0,
            ),
            (pma::CLASS_VERSION, ExtendedCounters::ATTRIBUTE) => (select, false),
            (pma::CLASS_VERSION, _) => return Err(status::UNSUPPORTED_ATTRIBUTE),
            _ => return Err(status::BAD_VERSION),
        };
        // A program knows each port of an adapter as the first of a device, and
        // `perfquery LID` names port 0.
        let is_own = |end: &End| {
            if self.node(at).is_switch() {
                [end.port, pma::ALL_PORTS].contains(&port)
            } else {
                *end == at && [0, 1, at.port, pma::ALL_PORTS].contains(&port)
            }
        };
        let ends: Vec<_> = self.ends_of(at.node).filter(is_own).collect();
        let mut sum = ends.first().map(|_| Counters::default()).ok_or(status::INVALID_VALUE)?;
        for end in ends {
            let Counters { bytes, packets, link_downed } = &mut self[end].counters;
            if header.method == method::SET {
                let cleared = bytes
                    .iter_mut()
                    .chain(&mut *packets)
                    .enumerate()
                    .filter(|(bit, _)| traffic_bits >> bit & 1 != 0);
                for (_, counter) in cleared {
                    *counter = 0;
                }
                *link_downed = if clears_downs { 0 } else { *link_downed };
            }
            for direction in [SENT, RECEIVED] {
                sum.add(direction, (bytes[direction], packets[direction]));
            }
            sum.link_downed = sum.link_downed.saturating_add(*link_downed);
        }
        let wide = [
            sum.bytes[SENT] / 4,
            sum.bytes[RECEIVED] / 4,
            sum.packets[SENT],
            sum.packets[RECEIVED],
        ];
        Ok(if header.attribute == PortCounters::ATTRIBUTE {
            let [sent_words, received_words, sent_packets, received_packets] =
                wide.map(|count| count.try_into().unwrap_or(u32::MAX));
            PortCounters {
                port,
                select,
                link_downed: sum.link_downed,
                sent_words,
                received_words,
                sent_packets,
                received_packets,
            }
            .emit()
            .to_vec()
        } else {
            let [sent_words, received_words, sent_packets, received_packets] = wide;
            ExtendedCounters {
                port,
                select,
                sent_words,
                received_words,
                sent_packets,
                received_packets,
            }
            .emit()
            .to_vec()
        })
    }
}
