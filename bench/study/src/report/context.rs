//! What stands around the charts: the machines, the settings and the tables of figures.

use adverb_harness::results::{Context, Host, Measurement};
use adverb_page::units::{bit_rate, count, counted, number, size, time};
use adverb_page::{Facts, Table, facts, join};

use super::series::{in_words, operation};

/// Where a run took place, in a line.
pub fn provenance(context: &Context) -> String {
    let Host { cpu, cores, kernel, .. } = &context.client;
    let cores = if *cores > 0 { counted((*cores).into(), "core") } else { String::new() };
    let day = context.started.split('T').next().unwrap_or_default();
    let kernel = if kernel.is_empty() { String::new() } else { format!("kernel {kernel}") };
    let parts: [&str; 5] = [&context.label, &context.path, &join([cpu.clone(), cores]), &kernel, day];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ")
}

/// The run itself, and its two machines.
pub fn cards(context: &Context) -> Vec<(String, Facts)> {
    let clock = context.clock.as_ref().map(|clock| {
        join([clock.name.clone(), clock.source.clone(), format!("{} to read", time(clock.read_ns))])
    });
    let mut run = facts([
        ("command", context.command.clone()),
        ("version", context.version.clone()),
        ("started", context.started.clone()),
        ("path", context.path.clone()),
        ("clock", clock.unwrap_or_default()),
    ]);
    run.extend(context.settings.iter().map(|(name, value)| {
        (name.replace('_', " "), value.as_str().map_or_else(|| value.to_string(), Into::into))
    }));
    let (client, server) = (host(&context.client), host(&context.server));
    let cards = [("Run", run), ("Client", client), ("Server", server)];
    cards
        .into_iter()
        .filter(|(_, facts)| !facts.is_empty())
        .map(|(title, facts)| (title.into(), facts))
        .collect()
}

fn host(host: &Host) -> Facts {
    let cores = (host.cores > 0).then(|| counted(host.cores.into(), "core"));
    let pinned = host.pinned_cpu.map(|core| format!("pinned to core {core}"));
    let nic = host.nic.as_ref().map(|nic| {
        let rate = nic.gbit_per_s.map(bit_rate).unwrap_or_default();
        join([nic.name.clone(), nic.driver.clone(), format!("MTU {}", nic.mtu), rate])
    });
    let mut all = facts([
        ("host", host.hostname.clone()),
        ("kernel", host.kernel.clone()),
        ("CPU", join([host.cpu.clone(), cores.unwrap_or_default(), pinned.unwrap_or_default()])),
        ("other load", host.other_load_cores.map(|cores| format!("{cores:.1} cores")).unwrap_or_default()),
        ("page size", if host.page_size > 0 { size(host.page_size) } else { String::new() }),
        ("NIC", nic.unwrap_or_default()),
    ]);
    let devices = host.devices.iter();
    all.extend(devices.map(|device| {
        (device.name.clone(), join([device.description.clone(), device.pages.clone(), device.faults.clone()]))
    }));
    all
}

/// A contender with the conditions that set it apart.
fn contender(result: &Measurement) -> String {
    let load = result.load_gbit_per_s.map(|load| format!("under {}", bit_rate(load)));
    let lost = result.lost.filter(|&lost| lost > 0).map(|lost| format!("{} lost", count(lost)));
    let wire = if result.name.ends_with(&result.wire) { String::new() } else { result.wire.clone() };
    let conditions =
        join([operation(result), wire, in_words(result.streams, result.mtu), result.faults.clone()]);
    join([result.name.clone(), conditions, load.unwrap_or_default(), lost.unwrap_or_default()])
}

fn cpu(result: &Measurement) -> [String; 2] {
    let sides = [&result.client, &result.server];
    sides.map(|side| side.as_ref().map(|side| format!("{:.0}%", side.cpu_percent)).unwrap_or_default())
}

pub fn latency_table(results: &[Measurement]) -> Table {
    let rows = results.iter().filter_map(|result| {
        let rtt = result.rtt_ns?;
        let figures = [rtt.min, Some(rtt.p50), rtt.p99, rtt.p999, rtt.max];
        let [min, p50, p99, p999, max] = figures.map(|ns| ns.map(time).unwrap_or_default());
        let [client, server] = cpu(result);
        Some([
            contender(result),
            result.sizes_in_words(),
            min,
            p50,
            p99,
            p999,
            max,
            count(result.messages),
            client,
            server,
        ])
    });
    let header = [
        "round trip",
        "size",
        "least",
        "median",
        "p99",
        "p99.9",
        "most",
        "samples",
        "client CPU",
        "server CPU",
    ];
    Table::new(header, 1, rows)
}

pub fn bandwidth_table(results: &[Measurement]) -> Table {
    let rows = results.iter().filter_map(|result| {
        let rate = result.messages_per_s.map(|rate| count(rate.round() as u64)).unwrap_or_default();
        let [client, server] = cpu(result);
        let costs = [&result.client, &result.server]
            .into_iter()
            .flatten()
            .map(|side| number(side.cpu_s_per_gigabyte));
        let costs = costs.collect::<Vec<_>>().join(" + ");
        Some([
            contender(result),
            result.sizes_in_words(),
            number(result.gbit_per_s?),
            rate,
            client,
            server,
            costs,
        ])
    });
    Table::new(["bandwidth", "size", "Gbit/s", "messages/s", "client CPU", "server CPU", "CPU s/GB"], 1, rows)
}
