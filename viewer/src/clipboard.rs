//! Keeping a trace's control codes off the clipboard, from where they may be pasted into a terminal.

use egui::{Context, FullOutput, OutputCommand, Plugin};

/// It sees all that is copied, be it by a button or by selecting a label's text.
pub struct Guard;

/// Whether a terminal may obey it: a control code, a line separator, or a change of writing direction.
fn is_obeyed(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn as_text(text: &str) -> String {
    let shown = |letter: char| match letter {
        '\t' => "    ".to_owned(),
        _ if letter != '\n' && is_obeyed(letter) => letter.escape_default().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(shown).collect()
}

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
                *text = as_text(text);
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
