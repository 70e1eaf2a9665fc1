use super::page::*;
use crate::survey::{Found, Survey};
use bytesize::ByteSize;

pub fn devices(survey: &Survey) -> Page {
    let row = |device: &Found| {
        let verdict = match (&device.refused, device.name.as_str()) {
            (Some(_), _) => (BAD, "refused"),
            (None, "cpu") => (DIM, "the reference"),
            (None, _) => (GOOD, "passes the self-test"),
        };
        let memory = ByteSize(device.memory_bytes).to_string();
        [(STRONG, &*device.name), (PLAIN, &device.model), (PLAIN, &device.driver), (PLAIN, &memory), verdict]
            .map(|(style, text)| (style, text.to_owned()))
    };
    let mut page = Page::default();
    page.table(0, survey.devices.iter().map(row));
    let refusals = survey.devices.iter().filter_map(|device| Some((BAD, &*device.name, device.refused.as_ref()?)));
    let remarks: Vec<_> = refusals.chain(survey.missing.iter().map(|gap| (DIM, gap.api, &gap.reason))).collect();
    if !remarks.is_empty() {
        page.gap();
    }
    for (style, subject, reason) in remarks {
        page.paragraph(0, (style, &format!("{subject}: ")), &format!("{reason}."));
    }
    page
}

pub fn checked(device: &str, what: &str, outcome: &anyhow::Result<String>) -> Page {
    let ((style, verdict), detail) = match outcome {
        Ok(detail) => ((GOOD, "ok      "), detail.clone()),
        Err(error) => ((BAD, "FAILED  "), format!("{error:#}")),
    };
    let mut page = Page::default();
    page.line(0, [(style, verdict), (STRONG, &format!("{device}  {what:<32}")), (PLAIN, &detail)]);
    page
}
