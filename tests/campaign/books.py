"""Workbooks for tests, with the changes to their XML that other programs would make."""

import io
import zipfile

import openpyxl


def book_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def parts_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def save(book, path, *replacements):
    book.save(plain := io.BytesIO())
    parts = parts_of(plain)
    for old, new in replacements:
        assert any(old.encode() in content for content in parts.values()), old
        parts = {name: content.replace(old.encode(), new.encode()) for name, content in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path
