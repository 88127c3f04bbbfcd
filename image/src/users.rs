//! The user that a container runs as, by the image's own lists.

use std::io;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// With `gid`.
    pub groups: Vec<u32>,
    pub home: String,
}

/// The fields of each line of `/etc/passwd` or `/etc/group` that has a number in its third, with that number.
fn rows(list: &str) -> impl Iterator<Item = (Vec<&str>, u32)> {
    list.lines().filter_map(|line| {
        let fields = Vec::from_iter(line.split(':'));
        let id = fields.get(2)?.parse().ok()?;
        Some((fields, id))
    })
}

/// `named` is `USER` or `USER:GROUP`, by name or number, or is empty for root. A number need not be listed. A user has
/// its further groups only if no group is named.
pub fn find(named: &str, passwd: &str, group: &str) -> io::Result<User> {
    let (user, own_group) = named.split_once(':').unwrap_or((named, ""));
    let user = if user.is_empty() { "0" } else { user };
    let unknown = |what, name| io::Error::other(format!("the image has no {what} `{name}`"));
    let number = user.parse::<u32>().ok();
    let row = rows(passwd).find(|(fields, uid)| number.map_or(fields[0] == user, |number| number == *uid));
    let uid = number.or(row.as_ref().map(|(_, uid)| *uid)).ok_or_else(|| unknown("user", user))?;
    let field = |at: usize| row.as_ref().and_then(|(fields, _)| fields.get(at).copied());
    let mut groups = Vec::new();
    if own_group.is_empty() {
        groups.push(field(3).and_then(|gid| gid.parse().ok()).unwrap_or(0));
        let lists_it = |members: &&str| members.split(',').any(|member| Some(member) == field(0));
        groups.extend(
            rows(group).filter(|(fields, _)| fields.get(3).is_some_and(lists_it)).map(|(_, gid)| gid),
        );
    } else {
        let listed = || rows(group).find(|(fields, _)| fields[0] == own_group).map(|(_, gid)| gid);
        groups.push(own_group.parse().ok().or_else(listed).ok_or_else(|| unknown("group", own_group))?);
    }
    let home = field(5).filter(|home| !home.is_empty()).unwrap_or("/").to_owned();
    Ok(User { uid, gid: groups[0], groups, home })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_or_number_with_its_groups() {
        let passwd = "root:x:0:0::/root:/bin/sh\n# note\ndb:x:999:998::/var/db:/bin/sh\n";
        let group = "db:x:998:\nssl:x:101:other,db\n";
        let find = |named| find(named, passwd, group).map(|user| (user.uid, user.groups, user.home));
        assert_eq!(find("").unwrap(), (0, vec![0], "/root".into()));
        assert_eq!(find("db").unwrap(), (999, vec![998, 101], "/var/db".into()));
        assert_eq!(find("999:ssl").unwrap(), (999, vec![101], "/var/db".into()));
        assert_eq!(find("5:6").unwrap(), (5, vec![6], "/".into()));
        assert_eq!(find("web").unwrap_err().to_string(), "the image has no user `web`");
        assert_eq!(find("db:web").unwrap_err().to_string(), "the image has no group `web`");
    }
}
