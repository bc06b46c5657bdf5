//! Feeds SMPs, performance queries and SA queries to a subnet, as the daemon carries them. Each
//! answer must be a response in its request's transaction, and each route must be true.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use softib_subnet::{End, Groups, Lane, Network};
use softib_wire::mad::{Header, MAD_LENGTH, Mad, class, method};
use softib_wire::{PERMISSIVE_LID, sa};

thread_local! {
    static CLUSTER: Network = {
        let dump = include_bytes!("../../../crates/subnet/tests/cluster.dump");
        let mut network = Network::from_dump(dump).unwrap();
        network.start_manager();
        network.settle();
        network
    };
}

struct Subnet {
    network: Network,
    groups: Groups,
    /// The adapters' ports.
    ends: Vec<End>,
}

/// A plausible header, and then runs of bytes anywhere, the header included.
fn request(input: &mut Unstructured, class: u8) -> Result<Mad> {
    let methods = [method::GET, method::SET, method::GET_TABLE, method::DELETE];
    let header = Header {
        base_version: 1,
        class,
        class_version: 1,
        method: *input.choose(&methods)?,
        attribute: input.int_in_range(0..=0x3f)?,
        modifier: input.int_in_range(0..=31)?,
        ..Header::default()
    };
    let mut mad = [0; MAD_LENGTH];
    mad[..Header::LENGTH].copy_from_slice(&header.emit());
    if class == class::SUBNET_DIRECTED {
        mad[32..36].fill(0xff);
    }
    for _ in 0..input.int_in_range(0..=7)? {
        let place = &mut mad[usize::from(input.arbitrary::<u8>()?)..];
        let length = input.int_in_range(1..=16)?.min(place.len());
        place[..length].copy_from_slice(input.bytes(length)?);
    }
    Ok(mad)
}

fn check_response(request: &Mad, response: &[u8]) {
    let [asked, answered] = [request, response].map(|mad| Header::parse(mad).unwrap());
    assert!(answered.is_response());
    assert_eq!((asked.tid, asked.attribute), (answered.tid, answered.attribute));
}

impl Subnet {
    fn carry_smp(&mut self, from: End, lid: u16, mut smp: Mad) {
        let (network, header) = (&mut self.network, Header::parse(&smp).unwrap());
        let at = match header.class {
            class::SUBNET_DIRECTED => network.carry_directed(from, lid, &mut smp),
            _ => network.route(from, lid, Lane::Management).ok(),
        };
        let Some(at) = at.filter(|at| network.is_for_agent(*at, &header)) else { return };
        network.way_back(at, network.lid_of(from), &smp);
        let request = smp;
        if network.answer_smp([from, at], &mut smp) {
            check_response(&request, &smp);
        }
    }

    fn administer(&mut self, from: End, mut query: Mad, is_own: bool) {
        if is_own {
            query[sa::Header::LENGTH + 16..][..16].copy_from_slice(&self.network[from].gid().0);
        }
        let lid = self.network.lid_of(from);
        if let Some(response) = self.network.administer(&mut self.groups, lid, &query) {
            check_response(&query, &response);
            let record = usize::from(sa::Header::parse(&response).unwrap().record_words) * 8;
            assert!((response.len() - sa::Header::LENGTH).is_multiple_of(record));
        }
    }

    fn check_route(&mut self, from: End, lid: u16) {
        let network = &mut self.network;
        match network.route(from, lid, Lane::Data) {
            Ok(at) => assert!(network[network.addressed(at)].has_lid(lid)),
            Err(stop) => assert!(!network.explain(stop, lid).is_empty()),
        }
        network.count_sent(from, Some(lid), (u64::MAX / 3, 1));
        let arrivals = network.multicast_arrivals(from, lid);
        assert!(arrivals.iter().all(|at| network[*at].peer.is_some()));
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let (control, from) = (input.arbitrary::<u8>()?, *input.choose(&self.ends)?);
        let lid = match input.arbitrary::<u8>()? {
            small @ ..192 => u16::from(small % 48),
            ..224 => PERMISSIVE_LID,
            _ => input.arbitrary()?,
        };
        let flag = control & 0x80 != 0;
        match control & 0xf {
            0..4 => self.carry_smp(from, lid, request(input, class::SUBNET)?),
            4..7 => self.carry_smp(from, lid, request(input, class::SUBNET_DIRECTED)?),
            7..11 => self.administer(from, request(input, class::SUBNET_ADMINISTRATION)?, flag),
            11 => {
                let query = request(input, class::PERFORMANCE)?;
                if let Ok(at) = self.network.route(from, lid, Lane::Data) {
                    let mut response = query;
                    self.network.answer_performance(at, &mut response);
                    check_response(&query, &response);
                }
            }
            12 if flag => self.network.start_manager(),
            12 => self.network.stop_manager(),
            13 => self.network.set_unplugged(from, flag),
            14 => self.network.set_is_sm(from, flag),
            _ => self.check_route(from, lid),
        }
        self.network.settle();
        for (from, lid, trap) in self.network.send_traps(flag) {
            self.carry_smp(from, lid, trap);
        }
        Ok(())
    }
}

pub fn check(data: &[u8]) {
    let network = CLUSTER.with(Network::clone);
    let ends = network.hosts().into_iter().flat_map(|host| host.devices).map(|(_, end)| end);
    let mut subnet = Subnet { ends: ends.collect(), network, groups: Groups::default() };
    let mut input = Unstructured::new(data);
    // A step can take milliseconds, and few are needed to reach any state.
    for _ in 0..16 {
        if input.is_empty() || subnet.step(&mut input).is_err() {
            break;
        }
    }
}
