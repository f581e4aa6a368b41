"""The extensions of point-cloud files, apart from the readers so that checking one is quick."""

TEXT = (".xyz", ".csv", ".tsv", ".txt", ".pts")
READERS = (".las", ".laz", ".ply", ".pcd", ".bin", ".npy", *TEXT)
WRITERS = (".las", ".laz", ".ply")
