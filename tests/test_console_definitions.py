"""Trying each kind of definition in the console, and approving a call there."""

from playwright.sync_api import Browser

from browser import Visit, visiting
from served import Served
from test_actions import BALANCE, BANK
from test_agents import CRM
from users import member


def test_each_kind_can_be_tried(visit: Visit) -> None:
    visit.server.sql(
        f"{CRM}; CREATE FUNCTION triple(n BIGINT) RETURNS BIGINT LANGUAGE sql AS $$ n * 3 $$"
    )
    for tab, name, values, shown in [
        ("Semantic views", "sales", {}, "100"),
        ("Retrievers", "find", {"v": "[0, 1]"}, "planted-2"),
        ("Object types", "person", {}, "planted-3"),
        ("Link types", "placed", {"Key": 3}, "100"),
        ("Functions", "triple", {"n": 1234}, "3702"),
    ]:
        visit.go("/definitions")
        visit.follow(tab)
        visit.follow(name)
        visit.fill(**values)
        visit.press("Run")
        visit.sees(shown)
        assert not visit.violations()


def test_a_call_is_rehearsed_made_and_approved(chromium: Browser, admin: Served) -> None:
    admin.sql(BANK.replace("AS UPDATE", "WITH (approval = true) AS UPDATE"))
    member(admin, "ann", "EXECUTE ON ACTION withdraw")
    member(admin, "bo", "APPROVE ON ACTION withdraw")
    with visiting(chromium, admin) as visit:
        visit.go("/definitions/actions/withdraw")
        visit.sign_in("ann")
        visit.fill(account=1, amount=30)
        visit.press("Call")
        visit.sees("Nothing was done")
        visit.page.get_by_label("How").select_option("For real")
        visit.press("Call")
        visit.sees("waits for another user")
    with visiting(chromium, admin) as visit:
        visit.go("/calls")
        visit.sign_in("bo")
        visit.press("Approve")
        visit.sees('"amount":30.00')
        visit.press("Approve")
        visit.row("withdraw", "succeeded")
    assert admin.value(BALANCE) == 70
