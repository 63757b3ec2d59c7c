"""Readers and writers of images, DICOM, video, volumes, tables and annotation formats."""
