project: shapes
