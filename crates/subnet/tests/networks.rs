//! Dumps, generated networks, and agents that are sent anything.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use softib_subnet::{End, Groups, Kind, Lane, Network, Shape};
use softib_wire::mad::{Header, MAD_LENGTH};

const CLUSTER: &str = include_str!("cluster.dump");

fn managed(mut network: Network) -> Network {
    network.start_manager();
    network.settle();
    network
}

fn ports(network: &Network) -> Vec<End> {
    network.hosts().iter().flat_map(|host| host.devices.iter().map(|(_, end)| *end)).collect()
}

fn picture(dump: &[u8]) -> String {
    managed(Network::from_dump(dump).unwrap()).to_dot()
}

#[test]
fn hosts_and_devices_come_from_descriptions_that_are_not_repeated() {
    let network = managed(Network::from_dump(CLUSTER.as_bytes()).unwrap());
    let mut found = Vec::new();
    for host in network.hosts() {
        for (device, end) in host.devices {
            found.push(format!(
                "{} {device} {} {}",
                host.name, network[end].info.lid, network[end].rate
            ));
        }
    }
    let expected = [
        "head mlx4_0 16 4xQDR",
        "head softib0 18 4xFDR",
        "H-0002c90300002220 softib0 20 1xSDR",
        "H-0002c90300003330 softib0 21 4xFDR10",
        "gpu01 mlx5_0 30 4xHDR",
        "gpu01 mlx5_1 31 2xHDR",
        "gpu02 softib0 32 4xEDR",
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_dump_reads_the_same_however_it_was_saved() {
    let utf16: Vec<_> =
        format!("\u{feff}{CLUSTER}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [
        CLUSTER.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{CLUSTER}").into_bytes(),
        CLUSTER.replace('\t', "    ").replace('\n', " \n  ").into_bytes(),
        format!("ibwarn: [7] mad_rpc: _do_madrpc failed\n{}", CLUSTER.trim_end()).into_bytes(),
        format!("./libibnetdisc/ibnetdisc.c:348; Failed\nsrc/query_smp.c:197; umad\n{CLUSTER}")
            .into_bytes(),
        utf16,
    ] {
        assert_eq!(picture(&variant), picture(CLUSTER.as_bytes()));
    }
}

#[test]
fn descriptions_in_latin_1_keep_their_letters() {
    for words in ["salle numéro 2", "Gerät Süd", "año", "Ærø", "São João", "20 °C", "é", "Größe"]
    {
        let dump = CLUSTER.replace("gpu02", words);
        let latin_1: Vec<_> = dump.chars().map(|letter| u8::try_from(letter).unwrap()).collect();
        assert!(picture(dump.as_bytes()).contains(words));
        assert_eq!(picture(&latin_1), picture(dump.as_bytes()), "{words}");
    }
}

#[test]
fn a_wrong_dump_is_refused_with_its_line_and_cause() {
    for (right, wrong, line, cause) in [
        ("Switch\t24", "Switch\t300", 14, "not a number of ports"),
        ("[2]\t\"S-0008f104003f0838\"[2]", "[25]\t\"S-0008f104003f0838\"[2]", 16, "no port 25"),
        ("[2]\t\"S-0008f104003f0838\"[2]", "[2]\t\"S-0008f104003f0838\"[1]", 16, "already"),
        ("\"H-0c42a10300006660\"[1]", "\"H-missing\"[1]", 42, "no node has the id"),
        ("4xQDR", "3xQDR", 27, "width and speed"),
        ("devid=0xb924", "devid=fast", 11, "hexadecimal"),
        ("# Line Nodes", "Line Nodes", 18, "not a line"),
    ] {
        let error = Network::from_dump(CLUSTER.replacen(right, wrong, 1).as_bytes()).unwrap_err();
        assert!(error.line == line && error.cause.contains(cause), "{wrong}: {error}");
    }
    assert!(Network::from_dump(b"").unwrap_err().cause.contains("without a Ca"));
}

#[test]
fn a_shared_guid_is_refused_where_only_the_switch_lists_the_cables() {
    let dump = b"Switch 2 \"s\"\n[1] \"a\"[1](7)\n[2] \"b\"[1](7)\nCa 1 \"a\"\nCa 1 \"b\"\n";
    let error = Network::from_dump(dump).unwrap_err();
    assert!(error.line == 3 && error.cause.contains("has the GUID of"), "{error}");
}

/// It would take an hour if each name were compared with all those before it.
#[test]
fn one_host_can_have_thousands_of_adapters() {
    let pair = |n| format!("Ca 1 \"h A{n}\"\n[1] \"h B{n}\"[1]\nCa 1 \"h B{n}\"\n");
    let dump: String = (0..5000).map(pair).collect();
    let hosts = Network::from_dump(dump.as_bytes()).unwrap().hosts();
    assert_eq!((hosts.len(), &*hosts[0].devices[9999].0), (1, "softib9999"));
}

#[test]
fn a_network_that_grows_on_demand_keeps_all_its_adapters_in_reach() {
    let mut network = managed(Network::empty());
    let ends: Vec<_> =
        (1..400).map(|number| network.plug(number, format!("n{number}"), 0)).collect();
    network.settle();
    assert!(
        ends.iter()
            .all(|end| network.reach(ends[0], *end).and(network.reach(*end, ends[398])).is_ok())
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn every_route_of_a_fat_tree_is_short(half in 2u8..5, fraction in 0.0..1.0) {
        let most = u32::from(half).pow(3) * 2;
        let adapters = 1 + (f64::from(most) * fraction) as u32;
        let network = managed(Network::generate(Shape::FatTree { adapters, ports: half * 2 }));
        let ends = ports(&network);
        prop_assert_eq!(ends.len(), adapters as usize);
        for (from, to) in ends.iter().flat_map(|from| ends.iter().map(move |to| (*from, *to))) {
            let mut links = 0;
            prop_assert_eq!(network.walk(from, network.lid_of(to), Lane::Data, |_| links += 1), Ok(to));
            let levels = if adapters <= u32::from(half).pow(2) * 2 { 2 } else { 3 };
            prop_assert!(links <= 2 * levels);
        }
    }

    #[test]
    fn a_damaged_dump_is_refused_or_gives_a_working_network(changes in prop::collection::vec((0..CLUSTER.len(), any::<u8>()), 1..4)) {
        let mut dump = CLUSTER.as_bytes().to_vec();
        changes.into_iter().for_each(|(place, byte)| dump[place] = byte);
        match Network::from_dump(&dump).map(managed) {
            Ok(network) => prop_assert!(ports(&network).iter().all(|end| network.node(*end).kind == Kind::Adapter && network.reach(*end, *end).is_ok())),
            Err(error) => prop_assert!((1..=CLUSTER.lines().count() + 3).contains(&error.line)),
        }
    }

    #[test]
    fn an_agent_answers_any_request_as_the_same_transaction(
        requests in prop::collection::vec((0usize..9, 1u8..3, 0x10u16..0x39, 0u32..4, any::<[[u8; 32]; 8]>(), any::<u8>()), 40),
    ) {
        let (mut network, mut groups) = (managed(Network::from_dump(CLUSTER.as_bytes()).unwrap()), Groups::default());
        for (cable, method, attribute, modifier, bytes, sparseness) in requests {
            let at = network.cables().nth(cable).unwrap()[usize::from(sparseness & 1)];
            let header = Header { class_version: 1, method, attribute, modifier, tid: 77, ..Header::default() };
            let mut request: [u8; MAD_LENGTH] = std::array::from_fn(|index| bytes.as_flattened()[index] & sparseness >> 3);
            request[..Header::LENGTH].copy_from_slice(&header.emit());
            let (mut smp, mut query) = (request, request);
            let is_answered = network.answer_smp([at; 2], &mut smp);
            network.answer_performance(at, &mut query);
            network.settle();
            let record = network.administer(&mut groups, 16, &request).unwrap();
            for response in [&query[..], &record].into_iter().chain(is_answered.then_some(&smp[..])) {
                prop_assert!(Header::parse(response).is_some_and(|header| header.is_response() && header.tid == 77));
            }
        }
    }
}

/// The link's rate, and then the warnings.
fn link_with([at_switch, at_adapter]: [&str; 2]) -> String {
    let text = format!(
        "Switch 8 \"S\"\n[1] \"A\"[1]\t{at_switch}\n\nHca 1 \"A\"\n[1] \"S\"[1] {at_adapter}\n"
    );
    let (network, warnings) = Network::from_dump_with_warnings(text.as_bytes()).unwrap();
    let network = managed(network);
    let rate = network[ports(&network)[0]].rate.to_string();
    warnings.iter().fold(rate, |text, warning| format!("{text}, {warning}"))
}

#[test]
fn a_link_has_the_width_and_speed_that_both_its_ends_allow() {
    for (options, rate) in [
        (["w=1", "w=1"], "1xEDR"),
        (["w=4", ""], "4xEDR"),
        (["", "w=12"], "12xEDR"),
        (["w=12", "W = 1"], "1xEDR"),
        (["w=0x3", "w=15"], "4xEDR"),
        (["w=1 s=1", "s=7"], "1xSDR"),
        (["s=3", ""], "4xDDR"),
        (["e=1 s=4", ""], "4xFDR"),
        (["s=4 e=0", "e=4"], "4xQDR"),
        (["", "# \"S\" lid 1 8xHDR"], "8xHDR"),
        (["# \"A\" lid 2 4xQDR s=4 w=1 v=4", ""], "4xQDR"),
    ] {
        assert_eq!(link_with(options), rate, "{options:?}");
    }
    for option in ["w=0", "w=64", "w=four", "w=", "w=1.5", "s=8", "e=16", "x=1"] {
        let read = link_with(["", option]);
        assert!(read.starts_with(&format!("4xEDR, line 5: \"{option}\" is ignored")), "{read}");
    }
}
