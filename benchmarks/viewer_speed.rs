//! Times the viewer on a trace, in a window of 1920x1080 with no display. A frame includes its tessellation.
//!
//!     cargo bench --bench viewer_speed -- "$PWD/large.tape"

#[allow(dead_code)]
#[path = "../viewer/tests/tasks/window.rs"]
mod window;

use cpu_time::{ProcessTime, ThreadTime};
use egui::{Key, vec2};
use gradtape_viewer::Options;
use std::time::{Duration, Instant};
use window::Window;

const FRAMES: usize = 240;
const MODULES: usize = 20;

/// The time that passed, and the CPU time of all threads.
fn timed(work: impl FnOnce()) -> [Duration; 2] {
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    work();
    [wall.elapsed(), cpu.elapsed()]
}

fn print(what: &str, [wall, cpu]: [Duration; 2]) {
    println!("{what:<42} {:>6} ms, {} ms of CPU", wall.as_millis(), cpu.as_millis());
}

fn until_current(window: &mut Window) {
    window.run_until(|window| window.0.state().shows_answer());
}

fn pan(window: &mut Window, what: &str) {
    window.settle();
    let start = window.rect("Graph canvas").left_center() + vec2(4.0, 0.0);
    window.0.hover_at(start);
    window.0.drag_at(start);
    window.0.step();
    let frame = |frame: usize| {
        let (angle, cpu) = (frame as f32 / FRAMES as f32 * std::f32::consts::TAU, ThreadTime::now());
        window.0.hover_at(start + vec2(100.0 - 100.0 * angle.cos(), 400.0 * angle.sin()));
        window.0.step();
        window.0.ctx.tessellate(window.0.output().shapes.clone(), 1.0);
        cpu.elapsed()
    };
    let mut frames: Vec<_> = (1..=FRAMES).map(frame).collect();
    window.0.drop_at(start);
    frames.sort();
    println!("{what:<42} {:>8.1?} of CPU at the median, {:.1?} at worst", frames[FRAMES / 2], frames[FRAMES - 1]);
}

/// The slowest of them.
fn open_modules(window: &mut Window) -> [Duration; 2] {
    window.press(Key::Minus);
    let open = |_| {
        window.settle();
        for _ in 0..MODULES {
            if window.shows("Open ") {
                break;
            }
            window.drag(window.rect("Graph canvas").left_bottom() + vec2(4.0, -4.0), vec2(0.0, -600.0));
        }
        let at = window.rect("Open ").center();
        window.0.hover_at(at);
        window.0.drag_at(at);
        window.0.step();
        window.0.drop_at(at);
        timed(|| until_current(window))
    };
    (0..MODULES).map(open).max_by_key(|[_, cpu]| *cpu).unwrap_or_default()
}

fn print_peak_memory(what: &str) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok());
    println!(
        "{what:<42} {:>8}",
        kibibytes.map_or("unknown".to_owned(), |it: u64| format!("{} MB", it * 1024 / 1_000_000))
    );
}

fn main() {
    let trace = std::env::args_os().nth(1).filter(|path| path != "--bench").expect("name a trace of large_trace");
    let (options, wall) = (Options { trace: Some(trace.into()), ..Options::default() }, Instant::now());
    let (cpu, mut window) = (ProcessTime::now(), Window::starting(options, [1920.0, 1080.0]));
    until_current(&mut window);
    print("The first frame with diagnosis and graph", [wall.elapsed(), cpu.elapsed()]);
    print("The rest: history and replayed values", timed(|| window.settle()));
    pan(&mut window, "A frame while panning");
    print("Opening a module, at worst", open_modules(&mut window));
    window.press(Key::F);
    pan(&mut window, "A frame while panning, zoomed out");
    window.0.key_press(Key::ArrowLeft);
    print("Going to the step before", timed(|| until_current(&mut window)));
    window.settle();
    print_peak_memory("Peak memory");
    print("Charting the memory of the whole run", timed(|| window.press(Key::Num3)));
    print_peak_memory("Peak memory with it");
}
