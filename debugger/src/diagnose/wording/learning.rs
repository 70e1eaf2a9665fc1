//! Why a run does not learn.

use super::terms::terms;
use crate::diagnose::failure::Failure;
use crate::diagnose::learning::activations::{Dead, Double};
use crate::diagnose::learning::broadcast::Broadcast;
use crate::diagnose::learning::cut::Cut;
use crate::diagnose::learning::divergence::Divergence;
use crate::diagnose::learning::updates::{Stale, Unchanged};
use crate::diagnose::learning::{Sign, Suspicion};
use crate::words::{counted, number, series};
use crate::{Framework, Node};
use gradtape_ops::Activation;

const MOST_NAMED: usize = 4;

/// Its headline, and the rest.
type Words = (String, Failure);

/// The parameters that a sentence is about.
struct Subject {
    names: String,
    is_one: bool,
}

impl Subject {
    fn new(names: &[String], count: usize) -> Subject {
        let shown = if count > MOST_NAMED { names.len().min(MOST_NAMED - 1) } else { names.len() };
        let noun = if shown == 0 { "unnamed parameter" } else { "more parameter" };
        let rest = (count > shown).then(|| counted((count - shown) as u64, noun));
        Subject { names: series(names[..shown].iter().cloned().chain(rest)), is_one: count == 1 }
    }

    fn does(&self, verb: &str) -> String {
        format!("{} {verb}{}", self.names, if self.is_one { "s" } else { "" })
    }

    fn them(&self) -> &'static str {
        if self.is_one { "it" } else { "them" }
    }
}

fn of_cut(cut: &Cut, suspicion: &Suspicion, subject: &Subject) -> Words {
    let (terms, op) = (terms(Framework::of(suspicion.rank)), suspicion.place.op.as_deref().unwrap_or("this op"));
    let (how, advice) = match cut {
        Cut::Detached => (format!("The way to the loss is cut here, by {}.", terms.detach), "use the tensor itself, without detaching it, or take the parameters out of the optimizer if they are frozen".to_owned()),
        Cut::LeftAsNumber => (
            format!("The way to the loss is cut here: .item() turns the value into {}, which has no graph.", terms.number),
            "compute the loss from the tensor, and call .item() only to log it".to_owned(),
        ),
        Cut::LeftAsArray => (
            "This line takes values that went through NumPy or a list, which cut them off from their graph.".to_owned(),
            "compute this part with tensors, and without detaching them".to_owned(),
        ),
        Cut::Choice => (
            format!("The way to the loss is cut here: {op} gives integers or flags, which have no derivative."),
            "use the scores themselves, a soft choice such as their softmax, or a straight-through estimate".to_owned(),
        ),
        Cut::NoGrad => (
            format!("The way to the loss is cut here: this op runs under {}.", terms.no_grad),
            format!("take this out of {}, or take the parameters out of the optimizer if they are frozen", terms.no_grad),
        ),
        Cut::ReentrantCheckpoint => (
            "This runs in a reentrant checkpoint. None of its inputs requires a gradient, so backward never enters it.".to_owned(),
            "pass use_reentrant=False to checkpoint".to_owned(),
        ),
        Cut::Wholly => {
            let text = "The graph of the loss begins here, from a new tensor. So the model's result has left it, as through NumPy.";
            let said = Failure::new("cut_graph", text).advising("compute the loss from the model's result with tensors");
            return (format!("No parameter gets a gradient, though an optimizer steps on {}.", subject.names), said);
        }
        Cut::Before(later) => (
            format!("The way to the loss is cut between this op and {}, by something that is no op, such as {}.", later.op_at(), terms.detach),
            "use this result itself, without detaching it".to_owned(),
        ),
    };
    let headline = format!(
        "{} the loss, but never {} a gradient.",
        subject.does("feed"),
        if subject.is_one { "gets" } else { "get" }
    );
    (headline, Failure::new("cut_graph", format!("An optimizer holds {}. {how}", subject.names)).advising(advice))
}

fn of_unchanged(unchanged: &Unchanged, suspicion: &Suspicion, subject: &Subject) -> Words {
    let (terms, names, them) = (terms(Framework::of(suspicion.rank)), &subject.names, subject.them());
    let passes = counted(suspicion.parameters.iter().map(|it| it.gradients).max().unwrap_or(0), "backward pass");
    let unheld = format!("no optimizer updates {them}");
    let (but, why, advice) = match unchanged {
        Unchanged::MadeLater(optimizer) => (
            unheld,
            format!(
                "This line makes {names} after the optimizer was made at {}. In {passes} nothing has changed {them}.",
                optimizer.short_line()
            ),
            "make the optimizer after this line".to_owned(),
        ),
        Unchanged::Unregistered => (
            unheld,
            format!(
                "The model uses {names} made here, and does not list {them} among its own, as happens to layers in a plain list or dict. In {passes} nothing has changed {them}."
            ),
            terms.register.to_owned(),
        ),
        Unchanged::HoldsOthers(maker) => (
            unheld,
            format!(
                "This optimizer holds only parameters that never get a gradient. The model that trains, with {names}, is made at {}.",
                maker.short_line()
            ),
            "give the optimizer the parameters of the model that is trained".to_owned(),
        ),
        Unchanged::Unheld => (unheld, String::new(), String::new()),
        Unchanged::NoStep { passes, .. } => (
            "the optimizer never steps".to_owned(),
            format!("This optimizer holds {names}, and has not stepped once in {}.", counted(*passes, "backward pass")),
            "call its step() after backward".to_owned(),
        ),
        Unchanged::ZeroedTooLate(step) => (
            "they are cleared before the optimizer steps".to_owned(),
            format!(
                "Each time, the gradients of {names} are cleared between backward and the step at {}, which then has nothing to apply.",
                step.short_line()
            ),
            "clear the gradients before backward, or after the step".to_owned(),
        ),
        Unchanged::ZeroRate { updates } => (
            "the learning rate is 0".to_owned(),
            format!(
                "This optimizer's learning rate is 0, and its last {} left {names} unchanged.",
                counted(*updates, "update")
            ),
            "set a rate above 0, or see why the scheduler gives 0".to_owned(),
        ),
        Unchanged::RoundsAway { updates, dtype, rate } => (
            format!("the updates round away in {dtype}"),
            format!(
                "{} left every bit of {names} unchanged. {} is below half the gap between two {dtype} numbers of that size.",
                counted(*updates, "update"),
                rate.map_or("Each step".to_owned(), |rate| format!(
                    "At a learning rate of {}, each step",
                    number(rate)
                ))
            ),
            match dtype.size_bytes() {
                ..=2 => format!("keep the parameters in f32, and compute in {dtype} with autocast"),
                _ => "raise the learning rate".to_owned(),
            },
        ),
    };
    (format!("{} gradients, but {but}.", subject.does("get")), Failure::new("not_updated", why).advising(advice))
}

fn of_stale(Stale { updates }: &Stale, subject: &Subject) -> Words {
    let text = format!(
        "Nothing clears the gradients of {} after this update, so the next backward pass adds to them. {} applied such a sum.",
        subject.names,
        counted(*updates, "update")
    );
    let said = Failure::new("stale_gradients", text).advising("call zero_grad() after this step, or before backward");
    ("Gradients that were applied are added to, and applied again.".to_owned(), said)
}

fn of_broadcast(Broadcast { op, samples, makers }: &Broadcast) -> Words {
    let [flat, column] = makers
        .each_ref()
        .map(|it| it.as_ref().map(|it| format!(" from {}", it.place().short_line())).unwrap_or_default());
    let text = format!(
        "A [{samples}]{flat} meets a [{samples}, 1]{column}, and they broadcast to [{samples}, {samples}]. So each sample is paired with every other, and not only with itself."
    );
    let said =
        Failure::new("broadcast_loss", text).advising("give both the same shape, as with squeeze(1) on the second");
    ("The loss mixes up the samples of a batch.".to_owned(), said.with_op(op, 0..op.inputs.len()))
}

fn activation_name(kind: Activation, node: &Node) -> String {
    match kind {
        Activation::Softmax => "softmax".to_owned(),
        _ => node.base_name().to_owned(),
    }
}

fn of_double(double: &Double) -> Words {
    let (headline, text, advice) = match double {
        Double::IntoLoss { activation, kind, loss } => {
            let own =
                if loss.called_traits().activation == Some(Activation::SigmoidLoss) { "sigmoid" } else { "softmax" };
            let (name, line) = (activation_name(*kind, activation), loss.place().short_line());
            (
                format!("A {name} goes into a loss that applies a {own} of its own."),
                format!(
                    "The loss at {line} takes scores, and is given this {name}'s results. Those lie between 0 and 1, so the model can never be sure, and its gradients fade."
                ),
                format!("give the loss the scores from before this {name}"),
            )
        }
        Double::OverOneElement(_) => (
            "A softmax runs over one element.".to_owned(),
            "Its dimension has the size 1, so its result is the same whatever it is given, and it passes no gradient."
                .to_owned(),
            "name the dimension that has the alternatives, or use a sigmoid for a single score".to_owned(),
        ),
    };
    (headline, Failure::new("double_activation", text).advising(advice))
}

fn of_dead(Dead { activation, kind, input, steps }: &Dead, subject: &Subject) -> Words {
    let (name, is_rectifier) = (activation_name(*kind, activation), *kind == Activation::Rectifier);
    let (state, advice) = match is_rectifier {
        true => ("gives only zeros", "use an activation with a slope below 0, such as leaky_relu or softplus"),
        false => ("is saturated", "normalise that layer's input, or make its weights smaller"),
    };
    let range = input
        .map(|it| format!(" Its inputs lie between {} and {}.", number(it.min), number(it.max)))
        .unwrap_or_default();
    let text = format!(
        "This {name} {state}, and has for {} or more.{range} So no gradient reaches {}.",
        counted(*steps, "step"),
        subject.names
    );
    (
        format!("A layer passes no gradient, since its {name} {state}."),
        Failure::new("dead_units", text).advising(advice).with_op(activation, [0]),
    )
}

fn of_divergence(&Divergence { first, last, since, learning_rate, update_ratio }: &Divergence) -> Words {
    let mut text = format!("The loss has been far above its start since step {since}.");
    text.extend(learning_rate.map(|rate| format!(" The learning rate was then {}.", number(rate))));
    text.extend(
        update_ratio.map(|ratio| {
            format!(" One update moved the typical weight by {} times its own size.", number(ratio.into()))
        }),
    );
    let advice = update_ratio.map(|_| "lower the learning rate".to_owned());
    let headline = format!("The loss went from {} to {}, and stayed there.", number(first), number(last));
    (headline, Failure { advice, ..Failure::new("loss_diverged", text) })
}

pub fn failure(suspicion: &Suspicion) -> Failure {
    let labels = suspicion.parameters.iter().filter_map(|it| suspicion.rank.names.label(it.label?));
    let parameters = Vec::from_iter(labels.map(|label| label.name.clone()).filter(|name| !name.is_empty()));
    let subject = &Subject::new(&parameters, suspicion.parameters.len());
    let (harm, said) = match &suspicion.sign {
        Sign::CutGraph(cut) => of_cut(cut, suspicion, subject),
        Sign::NotUpdated(unchanged) => of_unchanged(unchanged, suspicion, subject),
        Sign::StaleGradients(stale) => of_stale(stale, subject),
        Sign::BroadcastLoss(broadcast) => of_broadcast(broadcast),
        Sign::DoubleActivation(double) => of_double(double),
        Sign::DeadUnits(dead) => of_dead(dead, subject),
        Sign::LossDiverged(divergence) => of_divergence(divergence),
    };
    let (place, rank) = (suspicion.place.clone(), suspicion.rank.number);
    Failure { harm, place, rank, parameters: Some(parameters), ..said }
}

/// For what may be meant.
pub fn doubt(suspicion: &Suspicion) -> String {
    let Failure { harm, place, .. } = failure(suspicion);
    format!("{harm} If that is not meant, see {}.", place.short_line())
}
