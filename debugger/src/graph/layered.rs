//! A layered layout of one group, from top to bottom, in Sugiyama's stages: layers, their order, then coordinates.
//!
//! Unlike a general one, it has what nesting needs: a wire enters and leaves through the group's border and meets an open
//! member at a fixed port, and all readers of one tensor share a trunk.

pub(super) type Point = [f32; 2];

const MOST_BLOCKS_IN_LAYER: usize = 4;
const SWEEPS: usize = 6;
const BLOCK_SPACING: f32 = 22.0;
const WIRE_SPACING: f32 = 13.0;
const LEAST_GAP: f32 = 18.0;
const PADDING: f32 = 14.0;
/// A wire arrives no nearer than this to a block's corner.
const CORNER: f32 = 26.0;

pub(super) struct Block {
    pub size: Point,
    /// Room below it, for the label of its wire.
    pub tail: f32,
}

#[derive(Clone, Copy)]
pub(super) struct Pin {
    pub block: usize,
    /// From the block's centre. `None` where a wire may arrive anywhere.
    pub port: Option<f32>,
}

pub(super) struct Wire {
    /// `None` if it enters from outside.
    pub from: Option<Pin>,
    /// `None` if it leaves. Each says whether it is lit. They lie after `from`.
    pub to: Vec<(Option<Pin>, bool)>,
}

pub(super) struct Frame {
    /// Wires enter to the right of the title.
    pub title: Point,
    /// Each block gets a layer of its own.
    pub is_stack: bool,
}

/// A piece of a wire: straight down from `from` to the height `bend`, then curving to `to`.
#[derive(Debug)]
pub struct Link {
    /// In a layout, its wire. In a scene, the item whose result it carries.
    pub source: usize,
    pub from: Point,
    pub bend: f32,
    pub to: Point,
    pub is_lit: bool,
    /// It ends at a box that reads it.
    pub arrives: bool,
}

#[derive(Default)]
pub(super) struct Placed {
    pub size: Point,
    /// The top left of each block.
    pub corners: Vec<Point>,
    /// For each wire that crosses the border, where, from the centre. No wire both enters and leaves.
    pub ports: Vec<Option<f32>>,
    pub links: Vec<Link>,
}

/// A block, or a place where a wire crosses a layer.
#[derive(Default)]
struct Vertex {
    layer: usize,
    size: Point,
    x: f32,
    /// Its hops to the layer above, and to the one below.
    hops: [Vec<usize>; 2],
}

struct Hop {
    /// The upper end and the lower, each a vertex and a distance from its centre.
    ends: [(usize, f32); 2],
    wire: usize,
    is_lit: bool,
    arrives: bool,
    weight: f32,
}

const UP: usize = 0;
const DOWN: usize = 1;

struct Graph {
    vertices: Vec<Vertex>,
    hops: Vec<Hop>,
    layers: Vec<Vec<usize>>,
}

/// From 1 on. A block that reads nothing stands beside the one that ran before it, or just above its first reader.
fn assign_layers(count: usize, wires: &[Wire], is_stack: bool) -> Vec<usize> {
    let (mut writers, mut readers) = (vec![Vec::new(); count], vec![Vec::new(); count]);
    let mut enters = vec![false; count];
    for (wire, to) in wires.iter().flat_map(|wire| wire.to.iter().filter_map(move |(to, _)| Some((wire, (*to)?)))) {
        enters[to.block] |= wire.from.is_none();
        if let Some(from) = wire.from {
            writers[to.block].push(from.block);
            readers[from.block].push(to.block);
        }
    }
    let most = if is_stack { 1 } else { MOST_BLOCKS_IN_LAYER };
    let (mut layers, mut filled) = (vec![0; count], vec![0; count + 2]);
    for block in 0..count {
        let previous = block.checked_sub(1).map_or(1, |previous| layers[previous]);
        let unfed = if enters[block] { 1 } else { previous };
        let earliest = writers[block].iter().map(|&from| layers[from] + 1).max().unwrap_or(unfed);
        layers[block] = (earliest..filled.len()).find(|&layer| filled[layer] < most).unwrap_or(earliest);
        filled[layers[block]] += 1;
    }
    let mut is_side_chain = vec![false; count];
    for block in 0..count {
        is_side_chain[block] = !enters[block] && writers[block].iter().all(|&from| is_side_chain[from]);
    }
    for block in (0..count).rev().filter(|&block| is_side_chain[block]) {
        let first_reader = readers[block].iter().map(|&to| layers[to]).min().unwrap_or(0);
        if let Some(later) = (layers[block] + 1..first_reader).rfind(|&layer| filled[layer] < most) {
            filled[layers[block]] -= 1;
            filled[later] += 1;
            layers[block] = later;
        }
    }
    let used_up_to = |layer: usize| filled[..=layer].iter().filter(|&&blocks| blocks > 0).count();
    layers.into_iter().map(used_up_to).collect()
}

/// The positions nearest to the weighted targets that keep their order: pool-adjacent-violators.
fn nearest_in_order(targets: impl Iterator<Item = (f32, f32)>) -> Vec<f32> {
    let mut pools: Vec<(f32, f32, usize)> = Vec::new();
    for (target, weight) in targets {
        let mut pool = (target, weight, 1);
        while let Some((mean, heavy, count)) = pools.pop_if(|last| last.0 > pool.0) {
            pool = ((mean * heavy + pool.0 * pool.1) / (heavy + pool.1), heavy + pool.1, count + pool.2);
        }
        pools.push(pool);
    }
    pools.into_iter().flat_map(|(mean, _, count)| std::iter::repeat_n(mean, count)).collect()
}

impl Graph {
    fn add(&mut self, layer: usize, size: Point) -> usize {
        self.layers[layer].push(self.vertices.len());
        self.vertices.push(Vertex { layer, size, ..Vertex::default() });
        self.vertices.len() - 1
    }

    fn join(&mut self, ends: [(usize, f32); 2], wire: usize, is_lit: bool, arrives: bool) {
        let is_trunk = ends.iter().all(|&(vertex, _)| self.vertices[vertex].size[0] == 0.0);
        let weight = if is_lit { 12.0 } else { 1.0 } * if is_trunk { 4.0 } else { 1.0 };
        self.vertices[ends[UP].0].hops[DOWN].push(self.hops.len());
        self.vertices[ends[DOWN].0].hops[UP].push(self.hops.len());
        self.hops.push(Hop { ends, wire, is_lit, arrives, weight });
    }

    /// Returns the vertex at which it crosses the border, if it does.
    fn thread(&mut self, index: usize, wire: &Wire) -> Option<usize> {
        let at = |pin: Pin| (pin.block, pin.port.unwrap_or(0.0));
        let mut border = wire.from.is_none().then(|| self.add(0, [0.0; 2]));
        let mut head = wire.from.map(at).or(border.map(|entry| (entry, 0.0)))?;
        let bottom = self.layers.len() - 1;
        let layer_of = |to: Option<Pin>| to.map_or(bottom, |pin| self.vertices[pin.block].layer);
        let taps: Vec<_> = wire.to.iter().map(|&(to, is_lit)| (layer_of(to), to, is_lit)).collect();
        for layer in self.vertices[head.0].layer + 1..=bottom {
            for &(_, to, is_lit) in taps.iter().filter(|tap| tap.0 == layer) {
                let end = to.map_or_else(|| (*border.insert(self.add(bottom, [0.0; 2])), 0.0), at);
                self.join([head, end], index, is_lit, to.is_some_and(|pin| pin.port.is_none()));
            }
            let Some(is_lit) = taps.iter().filter(|tap| tap.0 > layer).map(|tap| tap.2).max() else { break };
            let next = (self.add(layer, [0.0; 2]), 0.0);
            self.join([head, next], index, is_lit, false);
            head = next;
        }
        border
    }

    fn x_of(&self, (vertex, offset): (usize, f32)) -> f32 {
        self.vertices[vertex].x + offset
    }

    /// Where each hop on one side would have the vertex, with its weight.
    fn pulls(&self, vertex: usize, side: usize) -> impl Iterator<Item = (f32, f32)> {
        let hops = self.vertices[vertex].hops[side].iter().map(|&hop| &self.hops[hop]);
        hops.map(move |hop| (self.x_of(hop.ends[side]) - hop.ends[1 - side].1, hop.weight))
    }

    /// The centres of a layer's vertices, packed tightly from 0.
    fn packed(&self, layer: usize) -> Vec<f32> {
        let widths = self.layers[layer].iter().map(|&vertex| self.vertices[vertex].size[0]);
        let centres = widths.scan((0.0, 0.0), |(x, last), width: f32| {
            *x += (*last + width) / 2.0 + if *last + width > 0.0 { BLOCK_SPACING } else { WIRE_SPACING };
            *last = width;
            Some(*x)
        });
        centres.collect()
    }

    fn centre(&mut self, layer: usize) {
        let packed = self.packed(layer);
        let middle = packed.first().zip(packed.last()).map_or(0.0, |(first, last)| (first + last) / 2.0);
        self.layers[layer].iter().zip(packed).for_each(|(&vertex, x)| self.vertices[vertex].x = x - middle);
    }

    fn crossings(&self) -> usize {
        let in_layer = |layer: &Vec<usize>| {
            let hops = layer.iter().flat_map(|&vertex| &self.vertices[vertex].hops[DOWN]);
            let ends: Vec<_> = hops.map(|&hop| self.hops[hop].ends.map(|end| self.x_of(end))).collect();
            ends.iter().map(|a| ends.iter().filter(|b| a[UP] < b[UP] && a[DOWN] > b[DOWN]).count()).sum::<usize>()
        };
        self.layers.iter().map(in_layer).sum()
    }

    /// The layers in the order of one sweep, and the side that it has already done.
    fn sweep(&self, number: usize) -> (Vec<usize>, usize) {
        let layers = 0..self.layers.len();
        if number.is_multiple_of(2) { (layers.collect(), UP) } else { (layers.rev().collect(), DOWN) }
    }

    /// By barycentres, keeping the order with the fewest crossings.
    fn order(&mut self) {
        (0..self.layers.len()).for_each(|layer| self.centre(layer));
        let mut best = (self.crossings(), self.layers.clone());
        for number in 0..SWEEPS {
            let (layers, side) = self.sweep(number);
            for layer in layers {
                let barycentre = |vertex: usize| {
                    let (sum, count) = self.pulls(vertex, side).fold((0.0, 0.0), |(sum, n), (x, _)| (sum + x, n + 1.0));
                    if count > 0.0 { sum / count } else { self.vertices[vertex].x }
                };
                let mut sorted: Vec<_> = self.layers[layer].iter().map(|&it| (barycentre(it), it)).collect();
                sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
                self.layers[layer] = sorted.into_iter().map(|(_, vertex)| vertex).collect();
                self.centre(layer);
            }
            let crossings = self.crossings();
            if crossings < best.0 {
                best = (crossings, self.layers.clone());
            }
        }
        self.layers = best.1;
        (0..self.layers.len()).for_each(|layer| self.centre(layer));
    }

    /// The weighted median of its neighbours, since that makes one wire straight where a mean would bend all.
    fn target(&self, vertex: usize, side: usize) -> (f32, f32) {
        let mut pulls: Vec<_> = self.pulls(vertex, side).collect();
        let firmness = if pulls.is_empty() { 0.01 } else { 1.0 };
        pulls.extend(self.pulls(vertex, 1 - side).filter(|_| firmness < 1.0));
        pulls.sort_by(|a, b| a.0.total_cmp(&b.0));
        let total: f32 = pulls.iter().map(|(_, weight)| weight).sum();
        let median = |mut pulls: &mut dyn Iterator<Item = &(f32, f32)>| {
            let mut sum = 0.0;
            (&mut pulls).find_map(|&(x, weight)| {
                sum += weight;
                (sum * 2.0 >= total).then_some(x)
            })
        };
        match median(&mut pulls.iter()).zip(median(&mut pulls.iter().rev())) {
            Some((low, high)) => ((low + high) / 2.0, total * firmness),
            None => (self.vertices[vertex].x, 0.001),
        }
    }

    fn align(&mut self) {
        for number in 0..=SWEEPS {
            let (layers, side) = self.sweep(number);
            for layer in layers {
                let packed = self.packed(layer);
                let targets = self.layers[layer].iter().map(|&vertex| self.target(vertex, side));
                let shifts = nearest_in_order(targets.zip(&packed).map(|((x, weight), least)| (x - least, weight)));
                for ((&vertex, least), shift) in self.layers[layer].iter().zip(packed).zip(shifts) {
                    self.vertices[vertex].x = least + shift;
                }
            }
        }
    }

    /// A wire comes straight down onto a block where it can. Those that cannot keep apart, in their order.
    fn arrival(&self, hop: &Hop) -> f32 {
        let block = &self.vertices[hop.ends[DOWN].0];
        if !hop.arrives {
            return self.x_of(hop.ends[DOWN]);
        }
        let from = self.x_of(hop.ends[UP]);
        let others = || block.hops[UP].iter().map(|&other| self.x_of(self.hops[other].ends[UP]));
        let reach = (block.size[0] / 2.0 - CORNER).max(0.0);
        let inset = |further: usize| (further as f32 * WIRE_SPACING).min(reach);
        let left = block.x - reach + inset(others().filter(|&x| x < from).count());
        let right = block.x + reach - inset(others().filter(|&x| x > from).count());
        from.max(left).min(right)
    }
}

/// `blocks` are in an order in which every wire goes forwards.
pub(super) fn place(blocks: &[Block], wires: &[Wire], frame: &Frame) -> Placed {
    let block_layers = assign_layers(blocks.len(), wires, frame.is_stack);
    let depth = block_layers.iter().max().map_or(0, |last| *last) + 2;
    let mut graph = Graph { vertices: Vec::new(), hops: Vec::new(), layers: vec![Vec::new(); depth] };
    let mut heights = vec![0.0f32; depth];
    heights[0] = frame.title[1];
    for (block, layer) in blocks.iter().zip(block_layers) {
        graph.add(layer, block.size);
        heights[layer] = heights[layer].max(block.size[1] + block.tail);
    }
    let borders: Vec<_> = wires.iter().enumerate().map(|(index, wire)| graph.thread(index, wire)).collect();
    graph.order();
    graph.align();

    let arrivals: Vec<_> = graph.hops.iter().map(|hop| graph.arrival(hop)).collect();
    let mut widest_turn = vec![0.0f32; depth];
    for (hop, to) in graph.hops.iter().zip(&arrivals) {
        let turn = &mut widest_turn[graph.vertices[hop.ends[UP].0].layer];
        *turn = turn.max((to - graph.x_of(hop.ends[UP])).abs());
    }
    let mut tops = vec![0.0; depth];
    for layer in 1..depth {
        let least = if layer == 1 || layer == depth - 1 { LEAST_GAP / 2.0 } else { LEAST_GAP };
        tops[layer] = tops[layer - 1] + heights[layer - 1] + least + (widest_turn[layer - 1] / 8.0).min(LEAST_GAP);
    }
    let edge = |sign: f32| graph.vertices.iter().map(move |it| it.x + sign * (it.size[0] / 2.0 + PADDING));
    let beside_title = graph.layers[0].first().map(|&entry| graph.vertices[entry].x - frame.title[0]);
    let left = edge(-1.0).chain(beside_title).reduce(f32::min).unwrap_or(0.0);
    let width = edge(1.0).fold(left + frame.title[0], f32::max) - left;
    let link = |(hop, to): (&Hop, &f32)| {
        let upper = &graph.vertices[hop.ends[UP].0];
        Link {
            source: hop.wire,
            from: [graph.x_of(hop.ends[UP]) - left, tops[upper.layer] + upper.size[1]],
            bend: tops[upper.layer] + heights[upper.layer],
            to: [to - left, tops[upper.layer + 1]],
            is_lit: hop.is_lit,
            arrives: hop.arrives,
        }
    };
    let port = |vertex: usize| graph.vertices[vertex].x - left - width / 2.0;
    let corner = |block: &Vertex| [block.x - block.size[0] / 2.0 - left, tops[block.layer]];
    Placed {
        size: [width, tops[depth - 1]],
        corners: graph.vertices[..blocks.len()].iter().map(corner).collect(),
        ports: borders.into_iter().map(|border| border.map(port)).collect(),
        links: graph.hops.iter().zip(&arrivals).map(link).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(count: usize, edges: &[(usize, usize)]) -> Placed {
        let pin = |block| Some(Pin { block, port: None });
        let wires =
            Vec::from_iter(edges.iter().map(|&(from, to)| Wire { from: pin(from), to: vec![(pin(to), false)] }));
        let blocks = Vec::from_iter((0..count).map(|_| Block { size: [100.0, 30.0], tail: 0.0 }));
        place(&blocks, &wires, &Frame { title: [0.0; 2], is_stack: false })
    }

    #[test]
    fn a_chain_is_a_straight_line() {
        let corners = placed(4, &[(0, 1), (1, 2), (2, 3)]).corners;
        assert!(corners.windows(2).all(|pair| pair[0][0] == pair[1][0] && pair[0][1] < pair[1][1]), "{corners:?}");
    }

    #[test]
    fn wires_that_would_cross_in_the_order_of_running_do_not() {
        let corners = placed(4, &[(0, 3), (1, 2)]).corners;
        assert_eq!(corners[0][0] < corners[1][0], corners[3][0] < corners[2][0]);
    }

    #[test]
    fn a_skip_goes_around_what_it_skips() {
        let Placed { corners, links, .. } = placed(3, &[(0, 1), (1, 2), (0, 2)]);
        let passing = links.iter().find(|link| link.source == 2 && link.arrives).unwrap();
        assert!(!(corners[1][0]..=corners[1][0] + 100.0).contains(&passing.from[0]));
    }
}
