"""Who decided and why, a log by name, a trend point for each delivery, settings, and courses."""

import json
import re
from typing import Any

import sqlalchemy as sa
from alembic import op

from epidverify.clinic.store.case_files import search_text_of

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _add_columns()
    _add_tables()
    database = op.get_bind()
    _describe_cases(database)
    _date_trend_points(database)
    _name_logged_files(database)


def _column(name: str, kind: Any, default: str | None = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _add_columns() -> None:
    columns = {
        "cases": [
            _column("decided_by", sa.String(), ""),
            _column("rejected_by", sa.String(), ""),
            _column("is_older", sa.Boolean(), "0"),
            _column("machine", sa.String(), ""),
            sa.Column("treated_from", sa.DateTime()),
            sa.Column("treated_until", sa.DateTime()),
            _column("in_question", sa.JSON(), "[]"),
        ],
        "files": [
            _column("facts", sa.JSON(), "{}"),
            _column("frame_uid", sa.String(), ""),
            sa.Column("part_of", sa.Integer()),
            _column("open_field_of", sa.String(), ""),
            _column("said_to_be", sa.String(), ""),
            _column("is_fraction", sa.Boolean(), "0"),
        ],
        "decisions": [_column("reason", sa.String(), "")],
        "log": [sa.Column("file_id", sa.Integer()), _column("machine", sa.String(), "")],
        "series": [sa.Column("baseline_from", sa.Date())],
        "trend_points": [_column("version", sa.Integer(), "1")],
    }
    for table, added in columns.items():
        for column in added:
            op.add_column(table, column)
    op.create_index("ix_files_part_of", "files", ["part_of"], sqlite_where=sa.text("part_of IS NOT NULL"))
    for name in ("user", "action", "file_id", "machine"):
        op.create_index(f"ix_log_{name}", "log", [name])


def _add_tables() -> None:
    def create(table: str, *parts: Any, indexed: tuple[str, ...] = ()) -> None:
        op.create_table(table, sa.Column("id", sa.Integer(), primary_key=True), *parts)
        for name in indexed:
            op.create_index(f"ix_{table}_{name}", table, [name])

    create(
        "effects",
        _column("entry_id", sa.Integer()),
        _column("case_id", sa.Integer()),
        sa.ForeignKeyConstraint(["entry_id"], ["log.id"], name="fk_effects_entry_id"),
        sa.ForeignKeyConstraint(["case_id"], ["cases.id"], name="fk_effects_case_id"),
        indexed=("case_id",),
    )
    create(
        "open_fields",
        _column("file_id", sa.Integer()),
        *(_column(name, sa.String()) for name in ("status", "quality", "model_sha256", "problem")),
        sa.Column("percent", sa.Double()),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="fk_open_fields_file_id"),
        sa.UniqueConstraint("file_id", name="uq_open_fields_file_id"),
        indexed=("status",),
    )
    create(
        "machines",
        *(_column(name, sa.String()) for name in ("key", "title")),
        _column("retired", sa.Boolean()),
        _column("practice", sa.JSON()),
        sa.UniqueConstraint("key", name="uq_machines_key"),
    )
    create(
        "techniques",
        _column("name", sa.String()),
        _column("settings", sa.JSON()),
        sa.UniqueConstraint("name", name="uq_techniques_name"),
    )
    create(
        "transfers",
        *(_column(name, sa.String()) for name in ("kind", "user", "patient_id", "uid", "status", "note")),
        *(_column(name, sa.Double()) for name in ("at", "next_try_at")),
        sa.Column("result_id", sa.Integer()),
        *(_column(name, sa.Boolean()) for name in ("with_ct", "stood")),
        _column("tries", sa.Integer()),
        sa.ForeignKeyConstraint(["result_id"], ["results.id"], name="fk_transfers_result_id"),
        indexed=("result_id", "status"),
    )
    create(
        "courses",
        *(_column(name, sa.Integer()) for name in ("revision", "times_asked")),
        *(_column(name, sa.Double()) for name in ("queued_at", "last_file_at")),
        *(_column(name, sa.String()) for name in ("status", "summary", "drift")),
        sa.Column("baseline_id", sa.Integer()),
        sa.ForeignKeyConstraint(["id"], ["cases.id"], name="fk_courses_id"),
        indexed=("status",),
    )
    create(
        "fractions",
        *(_column(name, sa.Integer()) for name in ("case_id", "version")),
        _column("files", sa.JSON()),
        *(
            _column(name, sa.String())
            for name in ("request", "status", "summary", "objections", "reviewed_by")
        ),
        *(sa.Column(name, sa.Integer()) for name in ("number", "held_version")),
        sa.Column("started_at", sa.DateTime()),
        _column("needs_a_look", sa.Boolean()),
        sa.ForeignKeyConstraint(["case_id"], ["cases.id"], name="fk_fractions_case_id"),
        indexed=("case_id", "needs_a_look"),
    )
    create(
        "fraction_versions",
        *(_column(name, sa.Integer()) for name in ("fraction_id", "version")),
        _column("at", sa.Double()),
        *(_column(name, sa.String()) for name in ("status", "summary", "pictures", "document")),
        sa.ForeignKeyConstraint(["fraction_id"], ["fractions.id"], name="fk_fraction_versions_fraction_id"),
        sa.UniqueConstraint("fraction_id", "version", name="uq_fraction_versions_fraction_id_version"),
    )
    create(
        "reviews",
        *(_column(name, sa.Integer()) for name in ("fraction_id", "version")),
        _column("at", sa.Double()),
        *(_column(name, sa.String()) for name in ("objections", "user", "reason", "comment")),
        sa.ForeignKeyConstraint(["fraction_id"], ["fractions.id"], name="fk_reviews_fraction_id"),
        indexed=("fraction_id",),
    )
    for table in ("fraction_versions", "reviews"):
        for change in ("UPDATE", "DELETE"):
            op.execute(
                f"CREATE TRIGGER {table}_no_{change.lower()} BEFORE {change} ON {table} "
                f"BEGIN SELECT RAISE(ABORT, 'the table {table} is append-only'); END"
            )


def _describe_cases(database: sa.Connection) -> None:
    decisions = "SELECT user FROM decisions JOIN results ON results.id = decisions.result_id WHERE"
    database.exec_driver_sql(
        f"""UPDATE cases SET
        decided_by = coalesce(({decisions} results.id = cases.result_id AND cases.decision IS NOT NULL
            ORDER BY decisions.id DESC), ''),
        rejected_by = coalesce(({decisions} case_id = cases.id AND decisions.decision = 'rejected'
            ORDER BY decisions.id DESC), ''),
        is_older = coalesce((SELECT coalesce(json_array_length(document, '$.checks'), 0) = 0
            FROM results WHERE id = cases.result_id), 0),
        machine = coalesce((SELECT json_extract(request, '$.machine')
            FROM results WHERE id = cases.result_id), '')
        """
    )
    for number, *fields in database.exec_driver_sql(
        "SELECT id, patient_id, patient_name, label FROM cases"
    ).all():
        database.exec_driver_sql(
            "UPDATE cases SET search_text = ? WHERE id = ?", (search_text_of(*fields), number)
        )


def _date_trend_points(database: sa.Connection) -> None:
    """A plan's beams shared one time on each day, and a point did not say which version gave it."""
    database.exec_driver_sql(
        "UPDATE trend_points SET delivered_at = "
        "coalesce((SELECT taken_at FROM files WHERE sha256 = image_sha256), delivered_at)"
    )
    for (number,) in database.exec_driver_sql("SELECT id FROM results WHERE version > 1 ORDER BY id").all():
        query = "SELECT case_id, version, document FROM results WHERE id = ?"
        case_id, version, document = database.exec_driver_sql(query, (number,)).one()
        for beam in json.loads(document).get("beams", ()):
            for image in beam.get("images", [])[-1:]:
                database.exec_driver_sql(
                    "UPDATE trend_points SET version = ? WHERE case_id = ? AND image_sha256 = ?",
                    (version, case_id, image["sha256"]),
                )


def _name_logged_files(database: sa.Connection) -> None:
    """Only the new column is filled. What an entry says stays as it was written."""
    (guard,) = database.exec_driver_sql("SELECT sql FROM sqlite_master WHERE name = 'log_no_update'").one()
    database.exec_driver_sql("DROP TRIGGER log_no_update")
    for number, detail in database.exec_driver_sql("SELECT id, detail FROM log").all():
        if named := re.match(r"file (\d+)", detail):
            database.exec_driver_sql("UPDATE log SET file_id = ? WHERE id = ?", (int(named[1]), number))
    database.exec_driver_sql(guard)
