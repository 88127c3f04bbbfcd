//! Rewrites one file, so that each of its checks and steps can be switched off.

use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Attribute, BinOp, Expr, Stmt};

/// Returns the new text, and adds a line about each bug to `bugs`. A bug's number is its position there.
pub fn plant(path: &str, text: &str, bugs: &mut Vec<String>) -> syn::Result<String> {
    let mut planter = Planter { path, text, bugs, insertions: Vec::new() };
    planter.visit_file(&syn::parse_file(text)?);
    // The sort is stable, so what was opened first is closed last.
    planter.insertions.sort_by_key(|(at, _)| *at);
    let mut planted = String::new();
    let mut copied = 0;
    for (at, insertion) in planter.insertions {
        planted.extend([&text[copied..at], &insertion]);
        copied = at;
    }
    Ok(planted + &text[copied..])
}

struct Planter<'a> {
    path: &'a str,
    text: &'a str,
    bugs: &'a mut Vec<String>,
    insertions: Vec<(usize, String)>,
}

impl Planter<'_> {
    /// Puts `node` between two texts, and plants what `inside` finds in it. `before` is given the bug's number.
    fn wrap(
        &mut self,
        node: &impl Spanned,
        what: &str,
        before: impl Fn(usize) -> String,
        inside: impl FnOnce(&mut Self),
        after: &str,
    ) {
        let span = node.span();
        let range = span.byte_range();
        let code: Vec<_> = self.text[range.clone()].split_whitespace().collect();
        self.insertions.push((range.start, before(self.bugs.len())));
        self.bugs.push(format!("{}:{}: {what}: {:.120}", self.path, span.start().line, code.join(" ")));
        inside(self);
        self.insertions.push((range.end, after.into()));
    }

    /// Of a chain of `&&` or `||`, each link is dropped in turn.
    fn force(&mut self, condition: &Expr, to: bool) {
        match condition {
            Expr::Let(_) => self.visit_expr(condition),
            Expr::Binary(chain) if matches!(chain.op, BinOp::And(_) | BinOp::Or(_)) => {
                self.visit_expr(condition)
            }
            _ => {
                let before = |bug| format!("moorline_kernel::planted::force({bug}, {to}, ");
                let what = if to { "always true" } else { "never true" };
                self.wrap(condition, what, before, |planter| planter.visit_expr(condition), ")")
            }
        }
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg"))
}

impl<'ast> Visit<'ast> for Planter<'_> {
    fn visit_item_mod(&mut self, module: &'ast syn::ItemMod) {
        if !is_for_tests(&module.attrs) {
            visit::visit_item_mod(self, module);
        }
    }

    fn visit_item_fn(&mut self, function: &'ast syn::ItemFn) {
        if function.sig.constness.is_none() {
            visit::visit_item_fn(self, function);
        }
    }

    fn visit_impl_item_fn(&mut self, function: &'ast syn::ImplItemFn) {
        if function.sig.constness.is_none() && function.sig.ident != "fmt" {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_item_const(&mut self, _: &'ast syn::ItemConst) {}

    fn visit_impl_item_const(&mut self, _: &'ast syn::ImplItemConst) {}

    fn visit_expr_if(&mut self, branch: &'ast syn::ExprIf) {
        self.force(&branch.cond, false);
        self.visit_block(&branch.then_branch);
        if let Some((_, other)) = &branch.else_branch {
            self.visit_expr(other);
        }
    }

    fn visit_arm(&mut self, arm: &'ast syn::Arm) {
        if let Some((_, guard)) = &arm.guard {
            self.force(guard, true);
        }
        self.visit_expr(&arm.body);
    }

    fn visit_expr_binary(&mut self, binary: &'ast syn::ExprBinary) {
        let neutral = match binary.op {
            BinOp::And(_) => true,
            BinOp::Or(_) => false,
            _ => return visit::visit_expr_binary(self, binary),
        };
        self.force(&binary.left, neutral);
        self.force(&binary.right, neutral);
    }

    fn visit_expr_method_call(&mut self, call: &'ast syn::ExprMethodCall) {
        match call.args.first() {
            Some(Expr::Closure(test)) if call.method == "filter" => {
                self.visit_expr(&call.receiver);
                self.force(&test.body, true);
            }
            _ => visit::visit_expr_method_call(self, call),
        }
    }

    fn visit_stmt(&mut self, statement: &'ast Stmt) {
        let is_step = match statement {
            // It may end a borrow.
            Stmt::Expr(Expr::Call(call), _) if matches!(&*call.func, Expr::Path(name) if name.path.is_ident("drop")) => {
                false
            }
            Stmt::Expr(Expr::Call(_) | Expr::MethodCall(_) | Expr::Try(_), Some(_)) => true,
            Stmt::Expr(Expr::Assign(assignment), Some(_)) => matches!(*assignment.left, Expr::Field(_)),
            _ => false,
        };
        if is_step {
            let before = |bug| format!("if moorline_kernel::planted::force({bug}, false, true) {{ ");
            self.wrap(statement, "skipped", before, |planter| visit::visit_stmt(planter, statement), " }");
        } else {
            visit::visit_stmt(self, statement);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_link_of_a_condition_and_each_step_gets_a_switch() {
        let mut bugs = Vec::new();
        let planted = plant("a.rs", "fn f() { if a && let B = b { c.d(e || f); } }", &mut bugs).unwrap();
        assert_eq!(
            planted.replace("moorline_kernel::planted::", ""),
            "fn f() { if force(0, true, a) && let B = b { if force(1, false, true) { c.d(force(2, false, e) || force(3, false, f)); } } }"
        );
        assert_eq!(bugs[..2], ["a.rs:1: always true: a", "a.rs:1: skipped: c.d(e || f);"]);
    }
}
