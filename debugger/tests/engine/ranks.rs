//! Going from a collective to the other ranks. The engine has no collectives, so these traces are written by hand.

use gradtape_debugger::graph::Sheet;
use gradtape_debugger::inspect::Detail;
use gradtape_debugger::{Node, Run};
use gradtape_recorder::format::*;
use gradtape_recorder::write::{Launch, RankFolder, Writer};
use std::path::Path;

/// A letter is an op: `c` a collective of ranks 0 and 1, `r` its result, `o` a collective of all three, `.` any other.
fn write_rank(trace: &Path, rank: u32, ops: &str) {
    let mut writer = Writer::create(&RankFolder::claim(trace, &Launch { rank, ..Launch::default() }).unwrap()).unwrap();
    let mut name = |name: Name| NameId(writer.append(&name) as u32);
    // Each rank numbers its names in its own way.
    (0..rank).for_each(|_| _ = name(Name::Text(String::new())));
    let [pair, all] = [vec![0, 1], vec![0, 1, 2]].map(|ranks| name(Name::Group(Group { name: "g".into(), ranks })));
    let [reduce, received, other] = ["c10d.allreduce_.default", OpDef::RECEIVED, "aten.exp.default"].map(|op| {
        let op = name(Name::Op(OpDef { name: op.to_owned(), ..OpDef::default() }));
        name(Name::Site(Site { op, ..Site::default() }))
    });
    for (at, letter) in ops.char_indices() {
        let latest = |group, of| Some(Collective { group, number: ops[..=at].matches(of).count() as u64 - 1 });
        let (site, collective) = match letter {
            'c' => (reduce, latest(pair, 'c')),
            'r' => (received, latest(pair, 'c')),
            'o' => (reduce, latest(all, 'o')),
            _ => (other, None),
        };
        writer.append(&Event::Op(Op { site, collective, ..Op::default() }));
    }
    writer.close(None).unwrap();
}

#[test]
fn a_collective_leads_to_the_same_one_on_the_ranks_of_its_group() {
    let folder = tempfile::tempdir().unwrap();
    for (rank, ops) in (0..).zip(["cr.ocrc", ".....c.o..c", "o"]) {
        write_rank(folder.path(), rank, ops);
    }
    let run = Run::open(folder.path(), None).unwrap();
    let links = |rank: usize, op| {
        let sheet = Sheet::load(&run.ranks[rank], EventId(0)..run.ranks[rank].end_event());
        let detail = Detail::of(&run, &sheet, EventId(op), &|| true).unwrap();
        Vec::from_iter(detail.other_ranks.iter().map(|(rank, place)| (*rank, place.event.0)))
    };
    assert_eq!(links(0, 0), [(1, 5)]);
    assert_eq!(links(1, 5), [(0, 0)]);
    assert_eq!(links(0, 3), [(1, 7), (2, 0)]);
    assert_eq!(links(0, 5), [(0, 4), (1, 10)], "a result leads to its own rank's collective too");
    assert_eq!(links(0, 6), [], "rank 1 never began it");
    assert_eq!(Node::get(&run.ranks[0], EventId(2)).unwrap().participants(&run).count(), 0);
}
