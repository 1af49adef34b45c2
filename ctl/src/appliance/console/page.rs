//! The console's own screens, made for 80 columns by 24.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::Paragraph;

use super::status::Status;
use crate::connect;
use crate::text::printable;

const MAX_NOTICE_ROWS: usize = 4;

/// Text that scrolls, above a prompt and the keys.
#[derive(Default)]
pub struct Page {
    body: Vec<(String, Style)>,
    /// A question, with as much of its answer as has been typed.
    pub prompt: Option<String>,
    pub keys: Vec<(&'static str, &'static str)>,
}

impl Page {
    pub fn heading(&mut self, text: &str) {
        if !self.body.is_empty() {
            self.say("");
        }
        self.body.push((text.into(), Style::new().bold()));
    }

    pub fn say(&mut self, text: impl Into<String>) {
        self.body.push((text.into(), Style::new()));
    }

    pub fn list(&mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) {
        lines.into_iter().for_each(|line| self.say(format!("  {}", line.as_ref())));
    }

    pub fn draw(mut self, frame: &mut Frame, area: Rect, scroll: &mut u16) {
        let wrapped = |(text, style): &(String, Style)| wrap(text, *style, area.width);
        let prompt = self.prompt.map(|text| wrapped(&(text + "_", Style::new().bold()))).unwrap_or_default();
        let rows: Vec<_> = self.body.iter().flat_map(wrapped).collect();
        let [rest, footer] = Layout::vertical([Fill(1), Length(1)]).areas(area);
        let [needed, asked] = [rows.len(), prompt.len()].map(|len| u16::try_from(len).unwrap_or(u16::MAX));
        let [body, question] =
            Layout::vertical([Length(needed.min(rest.height.saturating_sub(asked))), Fill(1)]).areas(rest);
        let hidden = needed.saturating_sub(body.height);
        *scroll = hidden.min(*scroll);
        self.keys.extend((hidden > 0).then_some(("↑↓", "more")));
        let keys =
            self.keys.iter().flat_map(|&(key, meaning)| [key.reversed(), format!(" {meaning}  ").into()]);
        frame.render_widget(Paragraph::new(rows).scroll((*scroll, 0)), body);
        frame.render_widget(Paragraph::new(prompt), question);
        frame.render_widget(Line::from_iter(keys), footer);
    }
}

/// Breaks at spaces where it can. Unlike a paragraph's own wrapping, it tells how many rows there are.
fn wrap(text: &str, style: Style, width: u16) -> Vec<Line<'static>> {
    let (letters, width) = (Vec::from_iter(printable(text).chars()), usize::from(width.max(1)));
    let (mut rest, mut rows) = (&letters[..], Vec::new());
    while rest.len() > width {
        let space = rest[..=width].iter().rposition(|&letter| letter == ' ').filter(|&at| at > width / 4);
        rows.push(&rest[..space.unwrap_or(width)]);
        rest = &rest[space.map_or(width, |at| at + 1)..];
    }
    rows.into_iter().chain([rest]).map(|row| Line::styled(String::from_iter(row), style)).collect()
}

/// Above every screen.
pub fn banner(status: &Status, refusal: Option<&str>, is_typing: bool, width: u16) -> Text<'static> {
    let addresses = match &status.addresses[..] {
        [] => "has no address".into(),
        all => all.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
    };
    let shell = if status.has_shell && !is_typing { "  ! opens a shell " } else { "" };
    let room = usize::from(width).saturating_sub(shell.len());
    let title = printable(&format!(" {}  management {addresses}", status.hostname));
    let title = Line::from(format!("{title:room$.room$}{shell}").reversed());
    let notices = refusal.into_iter().chain(status.notices.iter().map(String::as_str));
    let rows = notices.flat_map(|notice| wrap(notice, Style::new().yellow().bold(), width));
    [title].into_iter().chain(rows.take(MAX_NOTICE_ROWS)).collect()
}

pub fn machine(status: &Status) -> Page {
    let mut page = Page::default();
    if status.is_serving {
        page.heading("shunt is serving.");
        page.say(&match status.commands.is_empty() {
            true => "No host may connect yet: see `shunt host allow`.".into(),
            false => connect::invitation(&status.commands),
        });
        page.list(status.commands.iter().map(|command| &command.line));
        page.keys.push(("q", "back to top"));
    } else {
        trouble(status, &mut page);
    }
    page.heading("NICs");
    page.list(status.nics.is_empty().then_some("this machine has no NIC that the kernel has a driver for"));
    page.list(&status.nics);
    page.heading("NVMe drives");
    page.list(&status.drives);
    page.keys.extend(status.has_shell.then_some(("!", "shell")));
    page
}

fn trouble(status: &Status, page: &mut Page) {
    page.heading(match (status.has_file, status.is_starting, &status.error) {
        (false, ..) => "shunt is not serving: it has no configuration yet.",
        (_, true, None) => "shunt is starting.",
        (_, true, Some(_)) => "shunt is not serving, and is trying again. The last attempt ended with:",
        (_, false, None) => "shunt is not serving.",
        (_, false, Some(_)) => "shunt is not serving:",
    });
    page.body.extend(status.error.clone().map(|error| (error, Style::new().red().bold())));
    if status.is_starting && status.error.is_none() {
        return;
    }
    page.say("");
    if status.has_shell {
        page.say(match status.has_file {
            true => "Press ! to edit /etc/shunt/shunt.toml, or i to begin anew with `shunt init`.",
            false => "Press i to set it up with `shunt init`, which asks before it serves anything.",
        });
        page.keys.push(("i", "shunt init"));
    }
    let verb = if status.has_file { "edit" } else { "put a" };
    page.say(format!("From another computer, {verb} shunt.toml on the boot disk's SHUNT partition."));
    page.keys.extend(status.has_file.then_some(("r", "try again")));
}
