//! Reading a `KEY=VALUE` argument.

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=').ok_or("write KEY=VALUE")? {
        (_, value) if value.contains(',') && value.contains('=') => {
            Err("give each KEY=VALUE as an argument of its own")
        }
        (key, value) => Ok((key.trim().into(), value.trim().into())),
    }
}
