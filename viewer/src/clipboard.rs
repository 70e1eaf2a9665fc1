//! Keeping a trace's control codes off the clipboard, from where they may be pasted into a terminal.

use egui::{Context, FullOutput, OutputCommand, Plugin};
use gradtape_debugger::words::as_text;

/// It sees all that is copied, be it by a button or by selecting a label's text.
pub struct Guard;

/// For a name or a path, in which a line break would enter the rest as a command.
pub fn one_line(text: &str) -> String {
    text.replace('\n', "\\n")
}

impl Plugin for Guard {
    fn debug_name(&self) -> &'static str {
        "clipboard guard"
    }

    fn output_hook(&mut self, _: &Context, output: &mut FullOutput) {
        for command in &mut output.platform_output.commands {
            if let OutputCommand::CopyText(text) | OutputCommand::TextSelectionSettled(text) = command {
                *text = Vec::from_iter(text.split('\n').map(as_text)).join("\n");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_copied_keeps_its_lines_and_has_no_control_code() {
        let context = Context::default();
        context.add_plugin(Guard);
        let copy = |ui: &mut egui::Ui| ui.ctx().copy_text("é\u{1b}[201~\r\n\u{202e}".to_owned());
        let mut output = context.run_ui(egui::RawInput::default(), copy);
        output.textures_delta.clear();
        let expected = OutputCommand::CopyText("é\\u{1b}[201~\\r\n\\u{202e}".to_owned());
        assert!(output.platform_output.commands.contains(&expected));
    }
}
